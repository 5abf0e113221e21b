//! Later edges that the store has already, or that their own table has twice.
//!
//! A stored edge never changes. So one that is listed again is dropped where a build would have
//! given the same values, and is refused elsewhere.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use hopfeed_store::{Delta, Number, StoreReader, find_places};

use super::columns::ColumnReader;
use super::edges::{EdgeList, Listed};
use super::{Converter, Failure, Owner, Refused};

pub(super) const EDGES_PER_READ: usize = 1 << 16;

/// A stored edge with the ends of a listed one.
#[derive(Clone, Copy)]
pub(super) struct Twin {
    position: u64,
    pub id: u64,
}

impl Converter<'_> {
    pub(super) fn drop_duplicates<Reader: StoreReader + ?Sized>(
        &mut self,
        list: &mut EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let Some(schema) = list.schema else {
            return Ok(());
        };
        if schema.adds_loops {
            self.claim_added_loops(list, delta, reader)?;
        }
        if schema.coalesce {
            self.merge_listed(list, schema.doubles_loops)?;
            self.drop_stored(list, delta, reader)?;
        } else if self.store.edge_types[list.edge_type].undirected && !schema.multigraph {
            self.check_directions(list)?;
            self.check_unstored(list, delta, reader)?;
        }
        Ok(())
    }

    pub(super) fn own_times(&self, edge_type: usize, edges: &[Listed]) -> Option<Vec<u64>> {
        let times = self.edges[edge_type]
            .columns
            .iter()
            .find(|of| of.target.is_time)?;
        let key = |edge: &Listed| times.target.entry.dtype.order_key(times.row(edge.row));
        Some(edges.iter().map(key).collect())
    }

    /// For each edge, the last stored one with its ends and its time.
    pub(super) fn twins<Reader: StoreReader + ?Sized>(
        &self,
        (edge_type, edges): (usize, &[Listed]),
        own_times: Option<Vec<u64>>,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<Vec<Option<Twin>>, Failure<Reader::Error>> {
        let keys = self.keys_of((edge_type, edges), own_times, delta, reader);
        let placed =
            keys.and_then(|keys| find_places(reader, &self.store.edge_types[edge_type], &keys));
        let twin = |found: hopfeed_store::Placed| {
            found.twin.map(|id| Twin {
                position: found.place - 1,
                id,
            })
        };
        Ok(placed
            .map_err(Failure::Reading)?
            .into_iter()
            .map(twin)
            .collect())
    }

    /// The same at any time, which takes reading all in-edges of the targets.
    fn twins_at_any_time<Reader: StoreReader + ?Sized>(
        &self,
        (edge_type, edges): (usize, &[Listed]),
        reader: &Reader,
    ) -> Result<Vec<Option<Twin>>, Reader::Error> {
        let stored = &self.store.edge_types[edge_type];
        let mut found = HashMap::from_iter(edges.iter().map(|of| ((of.source, of.target), None)));
        let mut targets = Vec::from_iter(edges.iter().map(|edge| edge.target));
        targets.retain(|&target| target < stored.adjacency.num_targets());
        targets.sort_unstable();
        targets.dedup();
        let spans = targets.iter().zip(reader.spans(stored, &targets)?);
        let mut all = spans
            .flat_map(|(&target, of)| (of.first..of.first + of.degree).map(move |at| (target, at)));
        loop {
            let (targets, positions): (Vec<u32>, Vec<u64>) =
                all.by_ref().take(EDGES_PER_READ).unzip();
            if targets.is_empty() {
                return Ok(edges
                    .iter()
                    .map(|of| found[&(of.source, of.target)])
                    .collect());
            }
            for (at, edge) in reader.edges(stored, &positions)?.into_iter().enumerate() {
                if let Some(twin) = found.get_mut(&(edge.source, targets[at])) {
                    *twin = Some(Twin {
                        position: positions[at],
                        id: edge.id,
                    });
                }
            }
        }
    }

    /// The first of the edges that would change a column of its twin, with that column's name.
    pub(super) fn first_change<Reader: StoreReader + ?Sized>(
        &self,
        edge_type: usize,
        pairs: &[(Listed, Twin)],
        merges: bool,
        reader: &Reader,
    ) -> Result<Option<(usize, &str)>, Failure<Reader::Error>> {
        let positions = Vec::from_iter(pairs.iter().map(|(_, twin)| twin.position));
        for column in self.edges[edge_type]
            .columns
            .iter()
            .filter(|_| !pairs.is_empty())
        {
            let (target, of_edges) = (column.target, column.target.of_edges());
            let (rule, width) = (of_edges.merge_rule(), target.column.rows.row_bytes());
            let stored = reader
                .rows(&target.column.rows, &positions)
                .map_err(Failure::Reading)?;
            for ((edge, _), old) in pairs.iter().zip(stored.chunks_exact(width.max(1))) {
                let new = column.row(edge.row);
                let mut values = of_edges.numbers(old).zip(of_edges.numbers(new));
                let stays = match (&target.column.codec, merges) {
                    (Some(_), _) => {
                        !merges
                            && target
                                .in_all_forms(new.into(), super::Mode::Append)
                                .is_ok_and(|forms| forms[0] == old)
                    }
                    (None, false) => old == new,
                    (None, true) => {
                        of_edges.objection(rule, || old != new, false).is_none()
                            && values.all(|(old, new)| {
                                rule.finish(rule.combine(old, new), 2) == old || old.is_nan()
                            })
                    }
                };
                if !stays {
                    return Ok(Some((edge.row, &target.entry.name)));
                }
            }
        }
        Ok(None)
    }

    /// A build adds a loop only where none is listed, so the added one stands for the first that is.
    fn claim_added_loops<Reader: StoreReader + ?Sized>(
        &self,
        list: &mut EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let (stored, columns) = (
            &self.store.edge_types[list.edge_type],
            &self.edges[list.edge_type].columns,
        );
        let loops = Vec::from_iter(
            list.edges
                .iter()
                .copied()
                .filter(|of| of.source == of.target),
        );
        let earliest = columns.iter().find(|of| of.target.is_time).map(|times| {
            let mut row = Vec::new();
            times.target.of_edges().push_loop_row(1, &mut row);
            vec![times.target.entry.dtype.order_key(&row); loops.len()]
        });
        let mut claimed = HashMap::default();
        for (edge, twin) in
            loops
                .iter()
                .zip(self.twins((list.edge_type, &loops), earliest, delta, reader)?)
        {
            let Some(twin) = twin.filter(|of| stored.is_added_loop(of.id)) else {
                continue;
            };
            if !columns.is_empty() {
                let problem = "this node has the loop that the build added, whose values cannot change; leave the row out, or build again";
                return Err(list.table.refuse(edge.row, problem).into());
            }
            if let Entry::Vacant(free) = claimed.entry(edge.source) {
                free.insert(edge.row);
                list.new.listed_loops.push(twin.id);
            }
        }
        list.edges
            .retain(|edge| claimed.get(&edge.source) != Some(&edge.row));
        Ok(())
    }

    fn pair_of(&self, edge_type: usize, edge: &Listed) -> (u32, u32) {
        match self.store.edge_types[edge_type].undirected {
            true => (edge.source.min(edge.target), edge.source.max(edge.target)),
            false => (edge.source, edge.target),
        }
    }

    /// The first row of each pair gets the values of all.
    fn merge_listed(&mut self, list: &mut EdgeList, doubles_loops: bool) -> Result<(), Refused> {
        let edge_type = list.edge_type;
        let mut by_pair = list.edges.clone();
        by_pair.sort_by_key(|edge| self.pair_of(edge_type, edge));
        let same_pair = |one: &Listed, next: &Listed| {
            self.pair_of(edge_type, one) == self.pair_of(edge_type, next)
        };
        let groups = Vec::from_iter(by_pair.chunk_by(same_pair));
        list.edges.clear();
        for group in groups {
            let copies = 1 + usize::from(doubles_loops && group[0].source == group[0].target);
            let rows = Vec::from_iter(group.iter().flat_map(|of| [of.row].repeat(copies)));
            if rows.len() > 1 {
                merge_rows(list.table, &mut self.edges[edge_type].columns, &rows)?;
            }
            list.edges.push(group[0]);
        }
        list.edges.sort_unstable_by_key(|edge| edge.row);
        Ok(())
    }

    fn drop_stored<Reader: StoreReader + ?Sized>(
        &self,
        list: &mut EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let of = (list.edge_type, &list.edges[..]);
        let twins = match self.store.edge_types[of.0].time {
            Some(_) => self
                .twins_at_any_time(of, reader)
                .map_err(Failure::Reading)?,
            None => self.twins(of, None, delta, reader)?,
        };
        let pairs = Vec::from_iter(
            of.1.iter()
                .zip(&twins)
                .filter_map(|(&edge, &twin)| Some((edge, twin?))),
        );
        if let Some((row, name)) = self.first_change(of.0, &pairs, true, reader)? {
            let problem = format!(
                "the store has this edge already, and merging the two would change its {name:?}; leave the row out, or build again"
            );
            return Err(list.table.refuse(row, problem).into());
        }
        let mut twins = twins.into_iter();
        list.edges.retain(|_| twins.next().flatten().is_none());
        Ok(())
    }

    /// The store does not know in which direction an edge was listed, so a twin may be its reverse.
    fn check_unstored<Reader: StoreReader + ?Sized>(
        &self,
        list: &EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let of = (list.edge_type, &list.edges[..]);
        let twins = self.twins(of, self.own_times(of.0, of.1), delta, reader)?;
        let mut pairs = of.1.iter().zip(twins);
        let repeated = pairs.find(|(edge, twin)| twin.is_some() && edge.source != edge.target);
        repeated.map_or(Ok(()), |(edge, _)| {
            let problem = "the undirected graph has this edge already, perhaps listed the other way; leave the row out, or build again with --coalesce or --multigraph";
            Err(list.table.refuse(edge.row, problem).into())
        })
    }

    /// A pair that is listed in both directions would be stored twice in each.
    fn check_directions(&self, list: &EdgeList) -> Result<(), Refused> {
        let times = self
            .own_times(list.edge_type, &list.edges)
            .unwrap_or_default();
        let mut seen = foldhash::HashSet::default();
        for (
            at,
            &Listed {
                source,
                target,
                row,
            },
        ) in list.edges.iter().enumerate()
        {
            if source != target && seen.contains(&(target, source, times.get(at))) {
                let problem = "the edge reverses an earlier one, so the undirected graph would have each of them twice; list one direction";
                return Err(list.table.refuse(row, problem));
            }
            seen.insert((source, target, times.get(at)));
        }
        Ok(())
    }
}

/// Puts the merged values into the first of the rows.
fn merge_rows(table: Owner, columns: &mut [ColumnReader], rows: &[usize]) -> Result<(), Refused> {
    let (first, last) = (rows[0], rows[rows.len() - 1]);
    let differs = |column: &ColumnReader| {
        let numbers = |row| column.target.of_edges().numbers(column.row(row));
        rows.iter()
            .any(|&row| column.row(row) != column.row(first) && numbers(row).ne(numbers(first)))
    };
    let spans_time = columns.iter().any(|of| of.target.is_time && differs(of));
    for column in columns {
        let of_edges = column.target.of_edges();
        let (rule, name) = (of_edges.merge_rule(), of_edges.name);
        // A loop is doubled, and then meets itself.
        let objection = of_edges
            .objection(rule, || differs(column), spans_time)
            .filter(|_| first != last);
        if let Some((problem, _)) = objection {
            let problem = format!(
                "this edge and an earlier one would be merged, but {problem} {name:?}; keep one of them"
            );
            return Err(table.refuse(last, problem));
        }
        let mut totals: Vec<Number> = of_edges.numbers(column.row(first)).collect();
        for &row in &rows[1..] {
            for (total, next) in totals.iter_mut().zip(of_edges.numbers(column.row(row))) {
                *total = rule.combine(*total, next);
            }
        }
        let mut merged = Vec::new();
        for number in totals
            .into_iter()
            .map(|total| rule.finish(total, rows.len() as u64))
        {
            (of_edges.dtype.append(number, &mut merged)).ok_or_else(|| {
                let dtype = of_edges.dtype;
                table.refuse(last, format!("this edge and its duplicates add up to {number} in {name:?}, which is no valid {dtype}"))
            })?;
        }
        column.rows[first * merged.len()..][..merged.len()].copy_from_slice(&merged);
    }
    Ok(())
}
