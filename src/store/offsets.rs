//! Where each target's in-edges are among the positions, in any [`OffsetLayout`].

use super::error::require;
use super::manifest::EdgeTypeEntry;
use super::mapped::nothing;
use super::opening::Opening;
use super::{
    BitBlock, Bounds, EdgeOwners, Mapped, OffsetLayout, Span, StoreError, rank_in, read_scattered,
};

#[derive(Debug)]
pub(super) struct Offsets {
    layout: OffsetLayout,
    pub targets: Bounds,
    positions: Bounds,
    /// Each counts from its own partition's first position.
    parts: Vec<Mapped>,
}

impl Offsets {
    pub fn open(
        entry: &EdgeTypeEntry,
        targets: &Bounds,
        positions: &Bounds,
        opening: Opening,
    ) -> Result<Self, StoreError> {
        let layout = entry.offset_layout;
        let parts = if layout == OffsetLayout::OneEach {
            let fits = entry.offsets.is_empty() && targets.sizes().eq(positions.sizes());
            require(fits, || {
                format!("{:?} does not have one edge for each target", entry.name())
            })?;
            Vec::new()
        } else {
            let words = targets.sizes().map(|nodes| layout.words(nodes));
            opening.parts(&entry.offsets, words, 8)?
        };
        Ok(Self {
            layout,
            targets: targets.clone(),
            positions: positions.clone(),
            parts,
        })
    }

    /// `own` lists those of the targets that are here.
    pub fn derived(own: Mapped, owners: Option<&EdgeOwners>) -> Self {
        let (targets, positions, parts) = match owners {
            Some(of) => (
                of.targets.around_own(),
                of.positions.around_own(),
                vec![nothing(), own, nothing()],
            ),
            None => {
                let offsets: &[u64] = bytemuck::cast_slice(&own);
                let count = offsets.len() - 1;
                let from_zero = |end| Bounds::from_iter([0, end]);
                (
                    from_zero(count as u64),
                    from_zero(offsets[count]),
                    vec![own],
                )
            }
        };
        Self {
            layout: OffsetLayout::Listed,
            targets,
            positions,
            parts,
        }
    }

    #[inline(always)]
    fn listed(&self, partition: usize) -> &[u64] {
        bytemuck::cast_slice(&self.parts[partition])
    }

    #[inline(always)]
    fn blocks(&self, partition: usize) -> &[BitBlock] {
        bytemuck::cast_slice(&self.parts[partition])
    }

    /// The first position of a node's partition, and the node's two offsets from there.
    #[inline(always)]
    fn locate(&self, target: u32) -> (u64, &[u64; 2]) {
        let (partition, local) = self.targets.locate(target.into());
        let offsets = self.listed(partition)[local..].first_chunk();
        let base = self.positions.start(partition);
        (base, offsets.expect("the node exists"))
    }

    #[inline(always)]
    fn ranked_span(&self, target: u32) -> Span {
        let (partition, local) = self.targets.locate(target.into());
        let block = self.blocks(partition)[local / 64];
        Span {
            first: self.positions.start(partition) + rank_in(block, local as u64),
            degree: block[1] >> (local % 64) & 1,
        }
    }

    #[inline]
    pub fn span(&self, target: u32) -> Span {
        match self.layout {
            OffsetLayout::Listed => {
                let (base, offsets) = self.locate(target);
                between(base, offsets)
            }
            OffsetLayout::Ranked => self.ranked_span(target),
            OffsetLayout::OneEach => own_span(target),
        }
    }

    pub fn find_spans(&self, targets: &[u32], spans: &mut [Span]) {
        let pairs = spans.iter_mut().zip(targets);
        match self.layout {
            OffsetLayout::Listed => {
                let mut offsets = Vec::with_capacity(targets.len());
                for (span, &target) in pairs {
                    let (base, pair) = self.locate(target);
                    span.first = base;
                    offsets.push(pair);
                }
                read_scattered(&offsets, spans, |pair, span| {
                    *span = between(span.first, pair)
                });
            }
            // Two bits a node mostly stay in the cache.
            OffsetLayout::Ranked => pairs.for_each(|(span, &of)| *span = self.ranked_span(of)),
            OffsetLayout::OneEach => pairs.for_each(|(span, &of)| *span = own_span(of)),
        }
    }

    /// The same where some targets are appended ones, which have no edges here.
    pub fn find_any_spans(&self, targets: &[u32], spans: &mut [Span]) {
        let count = self.targets.total() as u32;
        let stored = Vec::from_iter(targets.iter().copied().filter(|&target| target < count));
        let beyond = Span {
            first: self.positions.total(),
            degree: 0,
        };
        // One more is read than is found, since the choice below takes no branch.
        let mut found = vec![beyond; stored.len() + 1];
        self.find_spans(&stored, &mut found[..stored.len()]);
        let mut next = 0;
        for (span, &target) in spans.iter_mut().zip(targets) {
            *span = std::hint::select_unpredictable(target < count, found[next], beyond);
            next += usize::from(target < count);
        }
    }

    /// The node whose in-edge is at a position.
    pub fn target_at(&self, position: u64) -> u32 {
        let (partition, local) = self.positions.locate(position);
        let node = match self.layout {
            OffsetLayout::Listed => {
                self.listed(partition)[1..].partition_point(|&end| end <= local as u64)
            }
            OffsetLayout::Ranked => {
                let blocks = self.blocks(partition);
                let index = blocks[1..].partition_point(|&[before, _]| before <= local as u64);
                let [before, bits] = blocks[index];
                let mut marked = (0..64).filter(|bit| bits >> bit & 1 == 1);
                64 * index + (marked.nth(local - before as usize)).expect("each edge is marked")
            }
            OffsetLayout::OneEach => local,
        };
        (self.targets.start(partition) + node as u64) as u32
    }

    /// Whether the spans of each partition's nodes follow each other, and hold all its edges.
    pub fn cover_all_edges(&self) -> bool {
        let mut sizes = (self.targets.sizes().zip(self.positions.sizes())).enumerate();
        sizes.all(|(partition, (nodes, edges))| match self.layout {
            OffsetLayout::Listed => {
                let offsets = self.listed(partition);
                offsets[0] == 0 && offsets.last() == Some(&edges) && offsets.is_sorted()
            }
            OffsetLayout::Ranked => {
                let blocks = self.blocks(partition);
                let marked = blocks.iter().try_fold(0, |count, &[before, bits]| {
                    (before == count).then(|| count + u64::from(bits.count_ones()))
                });
                marked == Some(edges) && rank_in(blocks[blocks.len() - 1], nodes) == edges
            }
            OffsetLayout::OneEach => nodes == edges,
        })
    }
}

#[inline(always)]
fn between(base: u64, &[start, end]: &[u64; 2]) -> Span {
    Span {
        first: base + start,
        degree: end.checked_sub(start).expect("edge offsets ascend"),
    }
}

#[inline(always)]
fn own_span(target: u32) -> Span {
    Span {
        first: target.into(),
        degree: 1,
    }
}
