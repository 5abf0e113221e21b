//! Turns a graph into files, and the manifest that lists them.

use std::collections::HashMap;

use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;

use super::csc::Csc;
use super::{Array, BuildError, Edges, Folder, Graph, Nodes, OriginalIds};
use crate::store::manifest::{
    ColumnEntry, EdgeTypeEntry, FORMAT_VERSION, FileEntry, Manifest, NodeTypeEntry,
    OriginalIdsEntry,
};
use crate::store::{Store, digest};

pub(super) const EXTENSION: &str = "hop";

type Save<'a> = dyn FnMut(&str, &[u8]) -> Result<(), BuildError> + 'a;

impl Graph {
    pub fn write(&self, mut folder: Folder, partitions: usize) -> Result<Manifest, BuildError> {
        let manifest = self.save(partitions, &mut |name, bytes| folder.save(name, bytes))?;
        folder.publish(&manifest)?;
        Ok(manifest)
    }

    /// The same store as [`Graph::write`] makes, in anonymous memory.
    pub fn to_store(&self, partitions: usize) -> Result<Store, BuildError> {
        let mut files: HashMap<String, Mmap> = HashMap::new();
        let manifest = self.save(partitions, &mut |name, bytes| {
            let failed = BuildError::writing(name.as_ref());
            let mut map = MmapMut::map_anon(bytes.len()).map_err(&failed)?;
            map.copy_from_slice(bytes);
            files.insert(name.into(), map.make_read_only().map_err(&failed)?);
            Ok(())
        })?;
        let mut open = |file: &FileEntry| Ok(files.remove(&file.path).expect("saved above"));
        Ok(Store::assemble(manifest, &mut open)?)
    }

    fn save(&self, partitions: usize, save: &mut Save) -> Result<Manifest, BuildError> {
        self.check(partitions)?;
        let sorted: Vec<Csc> = (self.edge_types.iter())
            .map(|edges| Csc::new(edges, self.node_types[edges.target_type].count))
            .collect();
        let mut files = Files(save);
        let node_types = (self.node_types.iter().enumerate())
            .map(|(index, nodes)| {
                let bounds = self.balanced_bounds(index, &sorted, partitions);
                files.node_type(&format!("nodes{index}"), nodes, bounds)
            })
            .collect::<Result<Vec<_>, _>>()?;
        let edge_types = (self.edge_types.iter().zip(&sorted).enumerate())
            .map(|(index, (edges, csc))| {
                files.edge_type(&format!("edges{index}"), edges, csc, &node_types)
            })
            .collect::<Result<_, _>>()?;
        Ok(Manifest {
            format_version: FORMAT_VERSION,
            num_partitions: partitions,
            node_types,
            edge_types,
        })
    }
}

struct Files<'a>(&'a mut Save<'a>);

impl Files<'_> {
    /// The checksum in the name keeps a rebuild from rewriting a published file.
    fn file(&mut self, stem: &str, bytes: &[u8]) -> Result<FileEntry, BuildError> {
        let checksum = digest::checksum(bytes);
        let path = format!("{stem}-{}.{EXTENSION}", &checksum[..16]);
        self.0(&path, bytes)?;
        Ok(FileEntry {
            path,
            bytes: bytes.len() as u64,
            checksum,
        })
    }

    fn parts(
        &mut self,
        stem: &str,
        bytes: &[u8],
        row_bytes: usize,
        bounds: &[u64],
    ) -> Result<Vec<FileEntry>, BuildError> {
        (bounds.windows(2).enumerate())
            .map(|(partition, rows)| {
                let part = &bytes[rows[0] as usize * row_bytes..rows[1] as usize * row_bytes];
                self.file(&format!("part{partition}-{stem}"), part)
            })
            .collect()
    }

    fn column(
        &mut self,
        stem: &str,
        (name, array): (&str, &Array),
        bounds: &[u64],
        sum: u128,
    ) -> Result<ColumnEntry, BuildError> {
        Ok(ColumnEntry {
            name: name.into(),
            dtype: array.dtype,
            row_shape: array.row_shape().to_vec(),
            digest: digest::of_column(array.dtype, array.row_shape(), sum),
            parts: self.parts(stem, &array.bytes, array.row_bytes(), bounds)?,
            split: None,
            num_classes: None,
        })
    }

    fn node_type(
        &mut self,
        stem: &str,
        nodes: &Nodes,
        bounds: Vec<u64>,
    ) -> Result<NodeTypeEntry, BuildError> {
        let mut columns = Vec::new();
        for (index, (name, array)) in nodes.columns.iter().enumerate() {
            let stem = format!("{stem}-column{index}");
            let sum = digest::sum_over_nodes(nodes.count, |node| {
                array.rows(node.into(), u64::from(node) + 1)
            });
            let split = (array.true_rows())
                .map(|rows| self.file(&format!("{stem}-split"), bytemuck::cast_slice(&rows)));
            columns.push(ColumnEntry {
                split: split.transpose()?,
                num_classes: array.num_classes(),
                ..self.column(&stem, (name, array), &bounds, sum)?
            });
        }
        let original_ids = (nodes.original_ids.as_ref()).map(|ids| self.original_ids(stem, ids));
        Ok(NodeTypeEntry {
            name: nodes.name.clone(),
            bounds,
            columns,
            original_ids: original_ids.transpose()?,
        })
    }

    fn original_ids(
        &mut self,
        stem: &str,
        ids: &OriginalIds,
    ) -> Result<OriginalIdsEntry, BuildError> {
        let mut offsets = vec![0u64];
        let mut text = String::new();
        for id in &ids.by_number {
            text.push_str(id);
            offsets.push(text.len() as u64);
        }
        let mut order: Vec<u32> = (0..ids.by_number.len() as u32).collect();
        order.par_sort_unstable_by_key(|&number| &ids.by_number[number as usize]);
        Ok(OriginalIdsEntry {
            is_text: ids.is_text,
            text: self.file(&format!("{stem}-id-text"), text.as_bytes())?,
            offsets: self.file(
                &format!("{stem}-id-offsets"),
                bytemuck::cast_slice(&offsets),
            )?,
            order: self.file(&format!("{stem}-id-order"), bytemuck::cast_slice(&order))?,
        })
    }

    fn edge_type(
        &mut self,
        stem: &str,
        edges: &Edges,
        csc: &Csc,
        node_types: &[NodeTypeEntry],
    ) -> Result<EdgeTypeEntry, BuildError> {
        if edges.undirected
            && let parallel @ 1.. = csc.count_parallel_edges()
        {
            tracing::warn!(
                "{parallel} edges are duplicates once reversed edges are added; if the input \
                 lists both directions already, leave out --undirected"
            );
        }
        let targets = &node_types[edges.target_type];
        let first_edge = |node: u64| csc.offsets[node as usize];
        let bounds: Vec<u64> = targets.bounds.iter().copied().map(first_edge).collect();
        let sum = |bytes: &[u8], width: usize| {
            digest::sum_over_nodes((csc.offsets.len() - 1) as u32, |node| {
                let [start, stop] = [0, 1].map(|next| first_edge(u64::from(node) + next) as usize);
                &bytes[start * width..stop * width]
            })
        };

        let mut offsets = Vec::new();
        for (partition, nodes) in targets.bounds.windows(2).enumerate() {
            let local: Vec<u64> = (nodes[0]..=nodes[1])
                .map(|node| first_edge(node) - bounds[partition])
                .collect();
            let stem = format!("part{partition}-{stem}-offsets");
            offsets.push(self.file(&stem, bytemuck::cast_slice(&local))?);
        }
        let mut columns = Vec::new();
        for (index, (name, by_id)) in edges.columns.iter().enumerate() {
            let array = by_position(by_id, csc);
            let (stem, sum) = (
                format!("{stem}-column{index}"),
                sum(&array.bytes, array.row_bytes()),
            );
            columns.push(self.column(&stem, (name, &array), &bounds, sum)?);
        }
        let (num_ids, width) = (edges.sources.len() as u64, csc.record_bytes());
        Ok(EdgeTypeEntry {
            source: node_types[edges.source_type].name.clone(),
            relation: edges.relation.clone(),
            target: targets.name.clone(),
            undirected: edges.undirected,
            num_ids,
            id_dtype: csc.id_dtype,
            digest: digest::of_edge_type(num_ids, edges.undirected, sum(csc.records(), width)),
            offsets,
            edges: self.parts(stem, csc.records(), width, &bounds)?,
            bounds,
            columns,
        })
    }
}

fn by_position(by_id: &Array, csc: &Csc) -> Array {
    let (count, width) = (csc.ids().len(), by_id.row_bytes());
    let mut bytes = vec![0; count * width];
    (bytes.par_chunks_mut(width.max(1)).zip(csc.ids()))
        .for_each(|(row, id)| row.copy_from_slice(by_id.rows(id, id + 1)));
    Array {
        dtype: by_id.dtype,
        shape: [&[count as u64], by_id.row_shape()].concat(),
        bytes: bytes.into(),
    }
}
