//! Tells quickly which of a node's in-edges come from a batch's rows, and from which.
//!
//! Few do, so a loop without branches first lists those that a set of bits lets through.

use hopfeed_store::RankedSet;

use super::relabel::Relabeller;

pub const EDGES_PER_BLOCK: usize = 1024;
/// A bit for every node is used for up to this many nodes a member. It then gives the row too.
const NODES_PER_MEMBER: u64 = 512;
/// Otherwise nodes share bits, of which there are this many for each member.
const BITS_PER_MEMBER: usize = 128;

#[derive(Default)]
pub struct Members {
    /// A node's bit is its number modulo their count, which is a power of two.
    bits: Vec<u32>,
    /// Where no two nodes share a bit: each member's rank, and the row at each rank.
    ranked: Option<(RankedSet, Vec<u32>)>,
}

impl Members {
    /// For a batch that is not disjoint.
    pub fn of_all(rows: &Relabeller) -> Self {
        let (nodes, num_nodes) = (rows.nodes(), rows.num_nodes());
        if rows.has_rows() && u64::from(num_nodes) > nodes.len() as u64 * NODES_PER_MEMBER {
            return Self::of(nodes);
        }
        let (set, mut by_rank) = (
            RankedSet::new(num_nodes, nodes.iter().copied()),
            vec![0; nodes.len()],
        );
        // Edges from a repeated seed come from its first row.
        for (row, &node) in nodes.iter().enumerate().rev() {
            by_rank[set.place(node).1 as usize] = row as u32;
        }
        Self {
            bits: bits_of(nodes, num_nodes as usize),
            ranked: Some((set, by_rank)),
        }
    }

    pub fn of(nodes: &[u32]) -> Self {
        let bits = bits_of(nodes, nodes.len() * BITS_PER_MEMBER);
        Self { bits, ranked: None }
    }

    /// Lists the places of the records whose source may be a member. There are at most a block of them.
    #[inline(always)]
    pub fn sift<'a>(
        &self,
        (words, stride): (&[u32], usize),
        out: &'a mut [u32; EDGES_PER_BLOCK],
    ) -> &'a [u32] {
        let count = match stride {
            2 => self.list(words.as_chunks::<2>().0.iter().map(|record| record[0]), out),
            _ => self.list(words.iter().copied().step_by(stride), out),
        };
        &out[..count]
    }

    // Inlined, the compiler turns the sum into a branch that is often mispredicted.
    #[inline(never)]
    fn list(&self, sources: impl Iterator<Item = u32>, out: &mut [u32; EDGES_PER_BLOCK]) -> usize {
        let mask = self.bits.len() - 1;
        let (bits, mut count) = (&self.bits[..=mask], 0);
        for (place, source) in sources.enumerate() {
            out[count % EDGES_PER_BLOCK] = place as u32;
            count += (bits[(source as usize / 32) & mask] >> (source % 32) & 1) as usize;
        }
        count
    }

    /// `rows` are those that it was made from.
    #[inline(always)]
    pub fn row(&self, rows: &Relabeller, node: u32, group: u32) -> Option<u32> {
        match &self.ranked {
            Some((set, by_rank)) => set.rank(node).map(|rank| by_rank[rank as usize]),
            None => rows.row(node, group),
        }
    }
}

/// There are at least this many.
fn bits_of(nodes: &[u32], count: usize) -> Vec<u32> {
    let mut words = vec![0; count.div_ceil(32).next_power_of_two()];
    let mask = words.len() - 1;
    (nodes.iter()).for_each(|&node| words[(node as usize / 32) & mask] |= 1 << (node % 32));
    words
}
