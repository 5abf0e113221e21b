//! A set of nodes that gives each member its place among the others, for caches of rows.

const NODES_PER_ENTRY: u32 = 32;

/// Each entry says which of 32 nodes are members, and how many before them are. So a lookup is
/// one cache miss.
#[derive(Debug)]
pub struct RankedSet(Vec<(u32, u32)>);

impl RankedSet {
    /// The members must be below `num_nodes`.
    pub fn new(num_nodes: u32, members: impl IntoIterator<Item = u32>) -> Self {
        let mut entries = vec![(0u32, 0); num_nodes.div_ceil(NODES_PER_ENTRY) as usize];
        for node in members {
            entries[(node / NODES_PER_ENTRY) as usize].0 |= 1 << (node % NODES_PER_ENTRY);
        }
        for at in 1..entries.len() {
            entries[at].1 = entries[at - 1].1 + entries[at - 1].0.count_ones();
        }
        Self(entries)
    }

    /// What a set takes, however many members it has.
    pub fn bytes(num_nodes: u32) -> u64 {
        u64::from(num_nodes.div_ceil(NODES_PER_ENTRY)) * size_of::<(u32, u32)>() as u64
    }

    /// For a member, the count of smaller members.
    #[inline(always)]
    pub fn rank(&self, node: u32) -> Option<u32> {
        let (is_member, rank) = self.place(node);
        is_member.then_some(rank)
    }

    /// Whether it is a member, and if so its rank. It takes no branch on that.
    #[inline(always)]
    pub fn place(&self, node: u32) -> (bool, u32) {
        let entry = self.0.get((node / NODES_PER_ENTRY) as usize);
        let (&(bits, before), bit) = (entry.unwrap_or(&(0, 0)), 1 << (node % NODES_PER_ENTRY));
        (bits & bit != 0, before + (bits & (bit - 1)).count_ones())
    }

    /// A bit for each node, lowest first, up to a multiple of 32.
    pub fn bits(&self) -> impl Iterator<Item = u8> {
        self.0.iter().flat_map(|entry| entry.0.to_le_bytes())
    }
}
