//! Binary searches that advance together, so that their cache misses overlap.

use crate::Span;

/// For each span of ascending keys, the first index whose key is not below its bound.
///
/// `read_keys` replaces each of some indices by its key.
#[inline(always)]
pub fn search_together(
    mut spans: Vec<Span>,
    bound: impl Fn(usize) -> u128,
    mut read_keys: impl FnMut(&mut [u64]),
) -> impl Iterator<Item = u64> {
    let is_open = |&index: &usize| spans[index].degree > 0 && bound(index) > 0;
    let mut open = Vec::from_iter((0..spans.len()).filter(is_open));
    let mut middles = Vec::with_capacity(open.len());
    while !open.is_empty() {
        middles.clear();
        middles.extend((open.iter()).map(|&index| spans[index].first + spans[index].degree / 2));
        read_keys(&mut middles);

        // Which half is left is a coin toss, so there are no branches here.
        let mut still_open = 0;
        for (at, &key) in middles.iter().enumerate() {
            let index = open[at];
            let Span { first, degree } = &mut spans[index];
            let is_early = u64::from(u128::from(key) < bound(index));
            *first += is_early * (*degree / 2 + 1);
            *degree = (*degree - is_early) / 2;
            open[still_open] = index;
            still_open += usize::from(*degree > 0);
        }
        open.truncate(still_open);
    }
    spans.into_iter().map(|span| span.first)
}
