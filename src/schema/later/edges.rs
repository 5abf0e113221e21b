//! Turns the ends and the foreign keys of later rows into edges, as a build would have.

use hopfeed_store::schema::{EdgeSchema, IdOrigin, Reading};
use hopfeed_store::{Delta, Dtype, EdgeKey, NewEdges, StoreReader};

use super::nodes::{Numbering, check_counts, check_unit};
use super::target::{Target, check_disjoint};
use super::{Converter, Failure, Keys, Mode, Owner, Refused};
use crate::Draw;

/// A few rows may all name unknown nodes by chance.
const MANY_DROPPED: u64 = 20;

#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub source: u32,
    pub target: u32,
    /// In its table, and in the type's columns.
    pub row: usize,
}

/// The edges of one type, before they get their other directions.
pub(super) struct EdgeList<'a> {
    pub edge_type: usize,
    /// `None` for a foreign key.
    pub schema: Option<&'a EdgeSchema>,
    /// The type whose table they are from.
    pub table: Owner,
    pub edges: Vec<Listed>,
    /// Those in the rows of updated nodes, which the store has already.
    pub repeated: Vec<Listed>,
    /// The updated nodes whose rows give no edge, each with its row.
    pub edgeless: Vec<(u32, usize)>,
    /// It has only its counts.
    pub new: NewEdges,
}

impl<'a> Converter<'a> {
    pub(super) fn list_edges<Reader: StoreReader + ?Sized>(
        &self,
        nodes: &mut [Numbering],
        reader: &Reader,
    ) -> Result<Vec<EdgeList<'a>>, Failure<Reader::Error>> {
        let mut lists = Vec::new();
        for (index, own) in self.nodes.iter().enumerate() {
            for (edge_type, keys) in &own.foreign_keys {
                lists.push(self.of_foreign_key((index, *edge_type), keys, nodes, reader)?);
            }
        }
        for index in 0..self.edges.len() {
            if let Some(schema) = self.edge_schema(index) {
                lists.push(self.of_ends((index, schema), nodes)?);
            }
        }
        // Those edges could never be had again, and a forgotten table is the likely cause.
        for list in lists.iter().filter(|_| self.mode != Mode::Request) {
            let (dropped, name) = (
                list.new.num_dangling,
                &self.store.edge_types[list.edge_type].name,
            );
            if dropped >= MANY_DROPPED && dropped > (list.edges.len() + list.repeated.len()) as u64
            {
                let problem = format!(
                    "{dropped} rows, which is most, would give no edge of {name:?}, since they name unknown nodes; append those nodes too"
                );
                return Err(list.table.refuse_all(problem).into());
            }
        }
        Ok(lists)
    }

    /// `None` for an id that names no node.
    fn end(
        &self,
        nodes: &mut [Numbering],
        node_type: usize,
        (key, is_null): (&[u8], bool),
    ) -> Result<Option<u32>, String> {
        let makes_nodes =
            || (self.node_schema(node_type)).is_some_and(|of| of.ids == IdOrigin::Occurring);
        match nodes[node_type].find(key) {
            None if !is_null && makes_nodes() => nodes[node_type].push(key).map(Some),
            found => Ok(found),
        }
    }

    fn of_foreign_key<Reader: StoreReader + ?Sized>(
        &self,
        (index, edge_type): (usize, usize),
        keys: &Keys,
        nodes: &mut [Numbering],
        reader: &Reader,
    ) -> Result<EdgeList<'a>, Failure<Reader::Error>> {
        let (table, parents) = (Owner::Nodes(index), self.store.edge_types[edge_type].target);
        let drops_unknown = (self.node_schema(index)).is_some_and(|of| of.table.drop_unknown);
        let stored = self.stored_parents(edge_type, &nodes[index].new.updated, reader);
        let mut stored = stored.map_err(Failure::Reading)?.into_iter();
        let (mut edges, mut new) = (Vec::new(), NewEdges::default());
        let relation = &self.store.manifest.edge_types[edge_type].relation;
        let name = relation.strip_prefix("f2p_").unwrap_or(relation);
        for (row, (key, is_null)) in keys.iter().enumerate() {
            let found = self.end(nodes, parents, (key, is_null));
            let (source, target) = (
                nodes[index].of_rows[row],
                found.map_err(|problem| table.refuse(row, problem))?,
            );
            if target.is_none() && !is_null && !drops_unknown {
                let problem = format!("the key {name:?} is {}", dangling(&nodes[parents], key));
                return Err(table.refuse(row, problem).into());
            }
            let is_update = source < nodes[index].stored.count;
            match (is_update.then(|| stored.next()).flatten().flatten(), target) {
                (Some(parent), _) if Some(parent) != target => {
                    let problem = format!(
                        "an update cannot change the key {name:?}, since no edge is ever deleted; keep the key, or build again"
                    );
                    return Err(table.refuse(row, problem).into());
                }
                (Some(_), _) => {}
                (None, Some(target)) => {
                    edges.push(Listed {
                        source,
                        target,
                        row,
                    });
                    new.num_filled += u64::from(is_update);
                }
                (None, None) if is_update => {}
                (None, None) if is_null => new.num_null += 1,
                (None, None) => new.num_dangling += 1,
            }
        }
        Ok(EdgeList {
            edge_type,
            schema: None,
            table,
            edges,
            repeated: Vec::new(),
            edgeless: Vec::new(),
            new,
        })
    }

    /// The node that each one's foreign key names in the store.
    fn stored_parents<Reader: StoreReader + ?Sized>(
        &self,
        edge_type: usize,
        nodes: &[u32],
        reader: &Reader,
    ) -> Result<Vec<Option<u32>>, Reader::Error> {
        let Some(reverse) = self.reverse_type(edge_type).filter(|_| !nodes.is_empty()) else {
            return Ok(Vec::new());
        };
        let reverse = &self.store.edge_types[reverse];
        let spans = reader.spans(reverse, nodes)?;
        let positions = Vec::from_iter(spans.iter().filter(|of| of.degree > 0).map(|of| of.first));
        let mut parents = reader.edges(reverse, &positions)?.into_iter();
        let parent = |degree: u64| Some((degree > 0).then(|| parents.next())??.source);
        Ok(spans.iter().map(|span| span.degree).map(parent).collect())
    }

    fn of_ends(
        &self,
        (index, schema): (usize, &'a EdgeSchema),
        nodes: &mut [Numbering],
    ) -> Result<EdgeList<'a>, Refused> {
        let (own, stored) = (&self.edges[index], &self.store.edge_types[index]);
        let mut list = EdgeList {
            edge_type: index,
            schema: Some(schema),
            table: Owner::Edges(index),
            edges: Vec::new(),
            repeated: Vec::new(),
            edgeless: Vec::new(),
            new: NewEdges::default(),
        };
        check_counts(list.table, &own.columns, own.rows.unwrap_or(0))?;
        let [sources, targets] = &own.ids[..] else {
            return Ok(list);
        };
        for (row, keys) in sources.iter().zip(targets.iter()).enumerate() {
            let mut end =
                |node_type: usize, key: (&[u8], bool)| match self.end(nodes, node_type, key)? {
                    None if schema.table.drop_unknown => Ok(None),
                    None if key.1 => Err("an end of the edge is blank or null; fill it in".into()),
                    None => Err(format!(
                        "an end of the edge is {}",
                        dangling(&nodes[node_type], key.0)
                    )),
                    found => Ok(found),
                };
            let ends = end(stored.source, keys.0)
                .and_then(|source| Ok((source, end(stored.target, keys.1)?)));
            let ends = ends.map_err(|problem: String| list.table.refuse(row, problem))?;
            let edge = (ends.0.zip(ends.1)).map(|(source, target)| Listed {
                source,
                target,
                row,
            });
            let updated = own.of_nodes.and_then(|table| {
                let nodes = &nodes[table.node_type];
                Some(nodes.of_rows[row]).filter(|&node| node < nodes.stored.count)
            });
            let is_kept = |edge: &Listed| edge.source != edge.target || !schema.removes_loops;
            match (edge.filter(is_kept), updated) {
                (Some(edge), Some(_)) => list.repeated.push(edge),
                (Some(edge), None) => list.edges.push(edge),
                (None, Some(node)) => list.edgeless.push((node, row)),
                (None, None) if edge.is_some() => {}
                (None, None) if keys.0.1 || keys.1.1 => list.new.num_null += 1,
                (None, None) => list.new.num_dangling += 1,
            }
        }
        Ok(list)
    }

    /// Gives the edges their other directions, and their reverse relation too.
    pub(super) fn add_edges<Reader: StoreReader + ?Sized>(
        &mut self,
        mut list: EdgeList,
        delta: &mut Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let (index, stored) = (list.edge_type, &self.store.edge_types[list.edge_type]);
        let first_new = self.store.node_types[stored.target].count;
        let needs_loops = list.schema.is_some_and(|of| of.adds_loops);
        let new_nodes =
            first_new..first_new + delta.nodes[stored.target].num_added() * u32::from(needs_loops);
        let has_updates = !(list.repeated.is_empty() && list.edgeless.is_empty());
        if list.edges.is_empty() && !has_updates && new_nodes.is_empty() {
            delta.edges[index] = list.new;
            return Ok(());
        }
        self.start(Owner::Edges(index));
        self.complete_columns(&list, reader)?;
        self.check_updates(&list, delta, reader)?;
        self.drop_duplicates(&mut list, delta, reader)?;
        let EdgeList {
            mut edges,
            mut new,
            schema,
            table,
            ..
        } = list;

        let is_loop = |edge: &&Listed| edge.source == edge.target;
        let looped = foldhash::HashSet::from_iter(edges.iter().filter(is_loop).map(|of| of.source));
        let (listed, row) = (edges.len(), self.edges[index].rows.unwrap_or(0));
        let loops = new_nodes.filter(|node| !looped.contains(node));
        edges.extend(loops.map(|node| Listed {
            source: node,
            target: node,
            row,
        }));
        let first_id = stored.adjacency.num_edges();
        new.added_loops = first_id + listed as u64..first_id + edges.len() as u64;
        if stored.undirected {
            let keeps_both = schema.is_some_and(|of| of.doubles_loops && !of.coalesce);
            for at in 0..listed {
                let Listed {
                    source,
                    target,
                    row,
                } = edges[at];
                (edges[at].source, edges[at].target) = (source.min(target), source.max(target));
                let opposite = Listed {
                    source: edges[at].target,
                    target: edges[at].source,
                    row,
                };
                edges.extend((source != target || keeps_both).then_some(opposite));
            }
        }
        if stored.adjacency.id_dtype() == Dtype::Uint32
            && first_id + edges.len() as u64 > u32::MAX.into()
        {
            let problem =
                "the edges would be more than their ids of 32 bits can count; build again";
            return Err(table.refuse_all(problem).into());
        }

        let mut columns = std::mem::take(&mut self.edges[index].columns);
        for column in &mut columns {
            column.rows.truncate(row * column.target.row_bytes());
            (column.target.of_edges()).push_loop_row(column.target.width(), &mut column.rows);
        }
        let reverse = self.fed_reverse(index, schema);
        for edge_type in [index].into_iter().chain(reverse) {
            let mut own = new.clone();
            let mut times = None;
            for target in Target::all((self.store, self.schema), Owner::Edges(edge_type)) {
                let name = &target.entry.name;
                let is_same = |of: Target| {
                    (&of.entry.name, of.entry.dtype, of.width())
                        == (name, target.entry.dtype, target.width())
                };
                let column = columns.iter_mut().find(|of| is_same(of.target)).ok_or_else(|| {
                    table.refuse_all(format!("only the reverse relation has {name:?}, so no table gives its rows; remove that column"))
                })?;
                let mut rows = Vec::with_capacity(edges.len() * target.row_bytes());
                edges
                    .iter()
                    .for_each(|edge| rows.extend(column.row(edge.row)));
                if target.is_time {
                    let dtype = target.entry.dtype;
                    times = Some(Vec::from_iter(
                        rows.chunks_exact(dtype.size())
                            .map(|time| dtype.order_key(time)),
                    ));
                }
                let forward = std::mem::replace(&mut column.target, target);
                let finished = column.finish(rows, self.mode);
                column.target = forward;
                own.columns
                    .push(finished.map_err(|(at, problem)| table.refuse(edges[at].row, problem))?);
            }
            check_disjoint(
                Target::all((self.store, self.schema), Owner::Edges(edge_type)),
                &own.columns,
            )
            .map_err(|(at, problem)| table.refuse(edges[at].row, problem))?;
            own.keys = self
                .keys_of((edge_type, &edges), times, delta, reader)
                .map_err(Failure::Reading)?;
            delta.edges[edge_type] = own;
            for edge in &mut edges {
                (edge.source, edge.target) = (edge.target, edge.source);
            }
        }
        Ok(())
    }

    /// The reverse relation, if the rows of the type give it its edges too.
    pub(super) fn fed_reverse(&self, index: usize, schema: Option<&EdgeSchema>) -> Option<usize> {
        (self.reverse_type(index)).filter(|_| schema.is_none_or(|of| of.reverse))
    }

    /// Draws the random splits, and refuses what else is lacking.
    fn complete_columns<Reader: StoreReader + ?Sized>(
        &mut self,
        list: &EdgeList,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let (stored, own) = (
            &self.store.edge_types[list.edge_type],
            &mut self.edges[list.edge_type],
        );
        for column in &mut own.columns {
            match (&column.target.schema.reading, column.count) {
                (_, Some(_)) if column.target.is_time => check_unit(list.table, column, reader)?,
                (_, Some(_)) => {}
                (&Reading::Drawn { seed, share }, None) => {
                    let draw = Draw {
                        seed,
                        share: share[0].0..share[1].0,
                    };
                    let is_drawn = draw.of_edges([stored.source, stored.target]);
                    column.rows = vec![0; own.rows.unwrap_or(0)];
                    for edge in list.edges.iter().chain(&list.repeated) {
                        column.rows[edge.row] = is_drawn(edge.source, edge.target).into();
                    }
                }
                (_, None) if list.edges.is_empty() => {}
                (_, None) => {
                    let (name, column) = (&stored.name, &column.target.entry.name);
                    let problem = format!(
                        "the edges {name:?} have the column {column:?}, which a foreign key cannot give; remove that column"
                    );
                    return Err(list.table.refuse_all(problem).into());
                }
            }
        }
        Ok(())
    }

    /// `own_times` are the order keys of the edges' own column of times, if they have one.
    pub(super) fn keys_of<Reader: StoreReader + ?Sized>(
        &self,
        (edge_type, edges): (usize, &[Listed]),
        own_times: Option<Vec<u64>>,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<Vec<EdgeKey>, Reader::Error> {
        let index = self.store.edge_types[edge_type].source;
        let sources = &self.store.node_types[index];
        let times = match (own_times, &sources.time) {
            (Some(own), _) => own,
            (None, None) => vec![0; edges.len()],
            (None, Some(time)) => {
                let stored = edges
                    .iter()
                    .map(|edge| edge.source)
                    .filter(|&node| node < sources.count);
                let mut stored = reader
                    .order_keys(time, &Vec::from_iter(stored.map(u64::from)))?
                    .into_iter();
                let place = sources
                    .columns
                    .iter()
                    .position(|column| column.name == time.name);
                let new = place.and_then(|at| delta.nodes[index].columns.get(at));
                let (new, dtype) = (new.map_or(&[][..], |column| &column.forms[0]), time.dtype);
                let key = |edge: &Listed| match edge.source.checked_sub(sources.count) {
                    Some(row) => dtype.order_key(&new[row as usize * dtype.size()..]),
                    None => stored.next().expect("one was read for each"),
                };
                edges.iter().map(key).collect()
            }
        };
        let key = |(&Listed { source, target, .. }, time)| EdgeKey {
            target,
            time,
            source,
        };
        Ok(edges.iter().zip(times).map(key).collect())
    }
}

fn dangling(nodes: &Numbering, key: &[u8]) -> String {
    let (id, name) = (nodes.spell(key), &nodes.stored.name);
    format!("{id}, which is no id of {name:?}, in the store or among these rows; add its row")
}
