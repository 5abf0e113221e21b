//! Lays segments over a store's types.

use std::sync::Arc;

use super::layer::Part;
use super::segment::{Contents, EDGES, ID_KEYS, ID_OFFSETS, ID_ORDER, UPDATED, rows_section};
use super::{AppendedEdge, Insertions, Layer, Segment};
use crate::error::require;
use crate::{Column, EdgeType, MAX_NODES, Mapped, NodeType, Owners, Store, StoreError, digest};

type Laid<T> = Result<T, StoreError>;
/// The segments that have something of one type.
type Touching<'a> = Vec<(&'a Segment, &'a Contents)>;

fn touching<'a>(segments: &'a [Arc<Segment>], owner: &str) -> Touching<'a> {
    let with_contents = |segment: &'a Arc<Segment>| Some((&**segment, segment.contents(owner)?));
    segments.iter().filter_map(with_contents).collect()
}

impl Store {
    /// With `merges_edges` false, edge types get the new targets and none of the new edges.
    pub(crate) fn lay(&mut self, segments: &[Arc<Segment>], merges_edges: bool) -> Laid<()> {
        for nodes in &mut self.node_types {
            nodes.lay(&touching(segments, &nodes.name))?;
        }
        for edges in &mut self.edge_types {
            let own = touching(if merges_edges { segments } else { &[] }, &edges.name);
            edges.lay(&own, &self.node_types)?;
        }
        Ok(())
    }

    /// The store as it would be after an append of this segment. It takes time for the segment's
    /// rows alone.
    ///
    /// What the segment changes gets a digest of its own, and knows what it lies over as `beneath`.
    pub fn with_segment(self: &Arc<Self>, segment: Arc<Segment>) -> Laid<Self> {
        let mut store = Self {
            node_types: self.node_types.clone(),
            edge_types: self.edge_types.clone(),
            manifest: self.manifest.clone(),
            digests: self.digests.clone(),
            segments: vec![segment.clone()],
            beneath: Some(self.clone()),
            derived_from: None,
            watch: None,
            ..**self
        };
        let of_nodes = store
            .node_types
            .iter_mut()
            .map(|of| (&of.name, &mut of.columns));
        for (owner, columns) in of_nodes.chain(
            store
                .edge_types
                .iter_mut()
                .map(|of| (&of.name, &mut of.columns)),
        ) {
            drop_unfit_copies(columns, &segment, owner);
        }
        store.lay(std::slice::from_ref(&segment), true)?;
        let mark = digest::checksum(segment.bytes());
        let relaid = |columns: &mut [Arc<Column>], beneath: &[Arc<Column>]| {
            for (column, beneath) in columns.iter_mut().zip(beneath) {
                if !Arc::ptr_eq(column, beneath) {
                    let own = Arc::make_mut(column);
                    own.digest.push_str(&mark);
                    own.beneath = Some(beneath.clone());
                }
            }
        };
        for (nodes, beneath) in store.node_types.iter_mut().zip(&self.node_types) {
            if nodes.count != beneath.count {
                nodes.time = None;
                relaid(&mut nodes.columns, &beneath.columns);
                nodes.time = same_among(&beneath.time, &nodes.columns);
                nodes.digest.push_str(&mark);
            }
        }
        for (index, edges) in store.edge_types.iter_mut().enumerate() {
            let beneath = &self.edge_types[index];
            let size = |of: &EdgeType| (of.adjacency.num_edges(), of.adjacency.num_targets());
            if size(edges) != size(beneath) {
                (edges.time, edges.ordered_by) = (None, None);
                relaid(&mut edges.columns, &beneath.columns);
                edges.time = same_among(&beneath.time, &edges.columns);
                edges.digest.push_str(&mark);
                edges.held_digest.push_str(&mark);
                edges.beneath = Some((self.clone(), index));
            }
            edges.find_order(&store.node_types);
        }
        Ok(store)
    }
}

/// A request's segment leaves out the quantized copies that its rows do not fit.
fn drop_unfit_copies(columns: &mut [Arc<Column>], segment: &Segment, owner: &str) {
    let Some(contents) = segment.contents(owner) else {
        return;
    };
    let has_rows = |copy: &Arc<Column>| {
        !(segment.section(contents, &rows_section(&copy.name, copy.quantization()))).is_empty()
    };
    for column in columns
        .iter_mut()
        .filter(|column| !column.copies.iter().all(has_rows))
    {
        Arc::make_mut(column).copies.retain(has_rows);
    }
}

fn same_among(column: &Option<Arc<Column>>, columns: &[Arc<Column>]) -> Option<Arc<Column>> {
    let name = &column.as_ref()?.name;
    columns.iter().find(|other| other.name == *name).cloned()
}

impl NodeType {
    fn lay(&mut self, segments: &Touching) -> Laid<()> {
        if segments.is_empty() {
            return Ok(());
        }
        let (first, mut updated) = (u64::from(self.count), Vec::new());
        for &(segment, of) in segments {
            let count = u64::from(self.count) + u64::from(of.added);
            let nodes = segment.section(of, UPDATED);
            let numbers = bytemuck::try_cast_slice::<_, u32>(&nodes);
            let are_known = numbers.is_ok_and(|all| all.iter().all(|&node| node < self.count));
            require(count <= MAX_NODES && are_known, || {
                format!("an append has nodes that {:?} cannot have", self.name)
            })?;
            let listed = [ID_KEYS, ID_OFFSETS, ID_ORDER].map(|name| segment.section(of, name));
            self.original_ids.extend(of.added, of.first_id, listed)?;
            self.count = count as u32;
            updated.push(nodes);
        }
        self.owners = (self.owners.as_ref()).map(|owners| owners.grown(self.count.into()));
        for column in &mut self.columns {
            let layer = |name: &str, row_bytes| {
                let part = |(&(segment, of), updated): (&(&Segment, &Contents), &Mapped)| {
                    let count = u64::from(of.added) + updated.len() as u64 / 4;
                    Ok(Part {
                        rows: segment.sized((of, name), count, row_bytes)?,
                        added: of.added.into(),
                        updated: Some(updated.clone()),
                    })
                };
                let parts = segments.iter().zip(&updated).map(part);
                Ok(Layer::following(
                    first,
                    row_bytes,
                    parts.collect::<Laid<_>>()?,
                ))
            };
            let mut laid = column.laid(&layer, self.owners.as_ref())?;
            if let Some(values) = &column.values {
                laid.values = Some(Arc::new(lay_values(values, segments)?));
            }
            *column = Arc::new(laid);
        }
        self.time = same_among(&self.time, &self.columns);
        Ok(())
    }
}

/// The values of new and of updated rows alike follow all earlier ones.
fn lay_values(values: &Column, segments: &Touching) -> Laid<Column> {
    let (first, size) = (values.rows.count(), values.dtype.size());
    let name = rows_section(&values.name, None);
    let added =
        |&(segment, of): &(&Segment, &Contents)| (segment.section(of, &name).len() / size) as u64;
    let layer = |name: &str, size| {
        let part = |own: &(&Segment, &Contents)| {
            Ok(Part {
                rows: own.0.sized((own.1, name), added(own), size)?,
                added: added(own),
                updated: None,
            })
        };
        let parts = segments.iter().map(part).collect::<Laid<_>>()?;
        Ok(Layer::following(first, size, parts))
    };
    let total = first + segments.iter().map(added).sum::<u64>();
    let owners = values.rows.owners().map(|owners| owners.grown(total));
    values.laid(&layer, owners.as_ref())
}

impl EdgeType {
    fn lay(&mut self, segments: &Touching, node_types: &[NodeType]) -> Laid<()> {
        let (sources, targets) = (&node_types[self.source], &node_types[self.target]);
        self.adjacency.grow_to(targets);
        let (first_id, mut edges) = (self.adjacency.num_edges(), Vec::new());
        for &(segment, of) in segments {
            segment.sized((of, EDGES), of.added.into(), size_of::<AppendedEdge>())?;
            let (own, before) = (segment.edges(&self.name), edges.len());
            let fits = |edge: &AppendedEdge| {
                edge.source < sources.count
                    && edge.target < targets.count
                    && edge.place <= first_id
                    && edge.row < of.added
            };
            let is_whole = own.iter().all(fits) && before + own.len() <= u32::MAX as usize;
            require(is_whole, || {
                format!("an append has edges that {:?} cannot have", self.name)
            })?;
            edges.extend_from_slice(own);
            (edges[before..].iter_mut()).for_each(|edge| edge.row += before as u32);
        }
        if !edges.is_empty() {
            // Each segment ascends already, so this sort only merges them.
            edges.sort();
            require(edges.is_sorted_by_key(|edge| edge.target), || {
                format!("the appended edges of {:?} are out of order", self.name)
            })?;
            let insertions = Insertions::new(&edges, first_id, self.ordered_by.is_some());
            self.insert(Arc::new(insertions), segments, targets)?;
        }
        self.find_order(node_types);
        Ok(())
    }

    fn insert(
        &mut self,
        edges: Arc<Insertions>,
        segments: &Touching,
        targets: &NodeType,
    ) -> Laid<()> {
        let shifted = |positions: &Owners| positions.shifted(&edges, targets);
        self.adjacency.insert(edges.clone(), shifted);
        let layer = |name: &str, row_bytes| {
            let part = |&(segment, of): &(&Segment, &Contents)| {
                Ok(Part {
                    rows: segment.sized((of, name), of.added.into(), row_bytes)?,
                    added: of.added.into(),
                    updated: None,
                })
            };
            let parts = segments.iter().map(part).collect::<Laid<_>>()?;
            Ok(Layer::inserted(edges.clone(), row_bytes, parts))
        };
        for column in &mut self.columns {
            let owners = column.rows.owners().map(shifted);
            *column = Arc::new(column.laid(&layer, owners.as_ref())?);
        }
        self.time = same_among(&self.time, &self.columns);
        Ok(())
    }

    fn find_order(&mut self, node_types: &[NodeType]) {
        self.ordered_by = (self.time.as_ref().or(node_types[self.source].time.as_ref())).cloned();
    }
}

impl Column {
    /// `layer` is given the name of a section, and the size of its rows.
    fn laid(
        &self,
        layer: &dyn Fn(&str, usize) -> Laid<Layer>,
        owners: Option<&Owners>,
    ) -> Laid<Self> {
        let mut column = self.clone();
        let section = rows_section(&self.name, self.quantization());
        let own = layer(&section, self.rows.row_bytes())?;
        column.rows.lay(Arc::new(own), owners);
        for copy in &mut column.copies {
            *copy = Arc::new(copy.laid(layer, owners)?);
        }
        Ok(column)
    }
}
