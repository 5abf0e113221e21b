//! Tells quickly which of a node's in-edges come from a batch's rows, and from which.
//!
//! Few do, so a loop without branches first lists those that a set of bits lets through.

use std::sync::Arc;

use hopfeed_store::RankedSet;

use super::relabel::Relabeller;

/// A bit for every node is used for up to this many nodes a member. It then gives the row too.
const NODES_PER_MEMBER: u64 = 512;
/// Otherwise nodes share bits, of which there are this many for each member.
const BITS_PER_MEMBER: usize = 128;

#[derive(Clone)]
pub enum Members {
    /// With the row of each member, by its rank.
    Exact(Arc<(RankedSet, Vec<u32>)>),
    /// The rows of a shared batch, or of one group.
    Hashed(Arc<Vec<u32>>),
}

impl Members {
    /// For a batch that is not disjoint.
    pub fn of_all(rows: &Relabeller) -> Self {
        let nodes = rows.nodes();
        if rows.has_rows() && u64::from(rows.num_nodes()) > nodes.len() as u64 * NODES_PER_MEMBER {
            return Self::hashed(nodes);
        }
        let set = RankedSet::new(rows.num_nodes(), nodes.iter().copied());
        let mut by_rank = vec![0; nodes.len()];
        // Edges from a repeated seed come from its first row.
        for (row, &node) in nodes.iter().enumerate().rev() {
            by_rank[set.place(node).1 as usize] = row as u32;
        }
        Self::Exact((set, by_rank).into())
    }

    pub fn hashed(nodes: &[u32]) -> Self {
        let mut words = vec![0; (nodes.len() * BITS_PER_MEMBER / 32).next_power_of_two()];
        let mask = words.len() - 1;
        (nodes.iter()).for_each(|&node| words[(node as usize / 32) & mask] |= 1 << (node % 32));
        Self::Hashed(words.into())
    }

    /// Lists the places of the records whose source may be a member. `out` has room for all.
    #[inline(always)]
    pub fn sift<'a>(&self, (words, stride): (&[u32], usize), out: &'a mut [u32]) -> &'a [u32] {
        #[inline(always)]
        fn list(
            sources: impl Iterator<Item = u32>,
            out: &mut [u32],
            passes: impl Fn(u32) -> bool,
        ) -> usize {
            let mut count = 0;
            for (place, source) in (0..).zip(sources) {
                out[count] = place;
                count += usize::from(passes(source));
            }
            count
        }
        let sources = words.chunks_exact(stride).map(|record| record[0]);
        let count = match self {
            Self::Exact(exact) => list(sources, out, |node| exact.0.place(node).0),
            Self::Hashed(bits) => {
                let (bits, mask) = (&bits[..], bits.len() - 1);
                list(sources, out, |node| {
                    bits[(node as usize / 32) & mask] >> (node % 32) & 1 == 1
                })
            }
        };
        &out[..count]
    }

    /// `rows` are those that it was made from.
    #[inline(always)]
    pub fn row(&self, rows: &Relabeller, node: u32, group: u32) -> Option<u32> {
        match self {
            Self::Exact(exact) => exact.0.rank(node).map(|rank| exact.1[rank as usize]),
            Self::Hashed(_) => rows.row(node, group),
        }
    }
}
