//! Sorts an edge list by (target, source, id) into compressed sparse columns.

use rayon::prelude::*;

use super::Edges;
use crate::store::{Dtype, Edge, prefetch};

pub struct Csc {
    /// Where each target's in-edges start, and the end of the last.
    pub offsets: Vec<u64>,
    /// For each edge: the source, then the id in one word or two.
    words: Vec<u32>,
    pub id_dtype: Dtype,
}

impl Csc {
    pub fn new(edges: &Edges, num_targets: u32) -> Self {
        if u32::try_from(edges.sources.len()).is_ok() {
            Self::with_records::<2>(edges, num_targets, Dtype::Uint32)
        } else {
            Self::with_records::<3>(edges, num_targets, Dtype::Uint64)
        }
    }

    fn with_records<const WORDS: usize>(edges: &Edges, num_targets: u32, id_dtype: Dtype) -> Self {
        const LOOKAHEAD: usize = 32;
        let mut degrees = vec![0; num_targets as usize];
        directions(edges).for_each(|(_, target, _)| degrees[target as usize] += 1);
        let offsets = offsets_from_degrees(&degrees);

        let mut words = vec![0; offsets[degrees.len()] as usize * WORDS];
        let records = words.as_chunks_mut::<WORDS>().0;
        let mut next = degrees;
        next.copy_from_slice(&offsets[..num_targets as usize]);
        directions(edges).for_each(|(source, target, id)| {
            if let Some(&later) = edges.targets.get(id + LOOKAHEAD) {
                prefetch(records.as_ptr().wrapping_add(next[later as usize] as usize));
            }
            let record = [source, id as u32, (id >> 32) as u32];
            records[next[target as usize] as usize].copy_from_slice(&record[..WORDS]);
            next[target as usize] += 1;
        });

        // Each list is in order of id already, which a stable sort keeps.
        let mut rest = records;
        let lists: Vec<&mut [[u32; WORDS]]> = (offsets.windows(2))
            .filter_map(|pair| rest.split_off_mut(..(pair[1] - pair[0]) as usize))
            .collect();
        (lists.into_par_iter()).for_each(|list| list.sort_by_key(|record| record[0]));
        Self {
            offsets,
            words,
            id_dtype,
        }
    }

    fn words_per_record(&self) -> usize {
        1 + self.id_dtype.size() / 4
    }

    pub fn record_bytes(&self) -> usize {
        4 * self.words_per_record()
    }

    pub fn records(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// The id at each position.
    pub fn ids(&self) -> impl IndexedParallelIterator<Item = u64> {
        (self.words.par_chunks_exact(self.words_per_record()))
            .map(|record| Edge::from_record(record).id)
    }

    /// How many edges run between the same two nodes as an earlier one.
    pub fn count_parallel_edges(&self) -> usize {
        let step = self.words_per_record();
        let source = |position: u64| self.words[position as usize * step];
        (self.offsets.par_windows(2))
            .map(|pair| {
                (pair[0] + 1..pair[1])
                    .filter(|&at| source(at) == source(at - 1))
                    .count()
            })
            .sum()
    }
}

/// Every stored direction as (source, target, id), in order of id.
fn directions(edges: &Edges) -> impl Iterator<Item = (u32, u32, usize)> {
    (edges.sources.iter().zip(&edges.targets).enumerate()).flat_map(|(id, (&source, &target))| {
        let reverse = (edges.undirected && source != target).then_some((target, source, id));
        std::iter::once((source, target, id)).chain(reverse)
    })
}

fn offsets_from_degrees(degrees: &[u64]) -> Vec<u64> {
    let ends = degrees.iter().scan(0, |total, degree| {
        *total += degree;
        Some(*total)
    });
    std::iter::once(0).chain(ends).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_pass_two_to_the_31() {
        let offsets = offsets_from_degrees(&[(1 << 31) - 1, 2]);
        assert_eq!(offsets, [0, 2_147_483_647, 2_147_483_649]);
    }

    #[test]
    fn wide_ids_give_the_order_of_narrow_ones() {
        let edges = Edges {
            sources: vec![2, 1, 1, 0, 2],
            targets: vec![0, 0, 0, 0, 1],
            undirected: true,
            ..Edges::default()
        };
        let wide = Csc::with_records::<3>(&edges, 3, Dtype::Uint64);
        for csc in [Csc::new(&edges, 3), wide] {
            assert_eq!(csc.offsets, [0, 4, 7, 9]);
            assert_eq!(csc.ids().collect::<Vec<_>>(), [3, 1, 2, 0, 1, 2, 4, 0, 4]);
            assert_eq!(csc.count_parallel_edges(), 2);
        }
    }
}
