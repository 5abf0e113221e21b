//! When the masks of two splits overlap. A mask with several values in a row has one for each fold.

use crate::split_of_mask;

/// Whether no row may be in both of these masks, each given by its name and its count of folds.
pub fn are_rival_masks((one, folds): (&str, usize), (other, other_folds): (&str, usize)) -> bool {
    split_of_mask(one) != split_of_mask(other)
        && (folds == other_folds || folds.min(other_folds) == 1)
}

/// Folds are compared one by one, and a single mask with each of them.
pub fn rows_in_both(
    (one, folds): (&[bool], usize),
    (other, other_folds): (&[bool], usize),
) -> impl Iterator<Item = usize> {
    let rows = one.chunks(folds).zip(other.chunks(other_folds)).enumerate();
    rows.filter_map(move |(row, (ours, theirs))| {
        let both = ours.iter().cycle().zip(theirs.iter().cycle());
        (both
            .take(folds.max(other_folds))
            .any(|(ours, theirs)| *ours && *theirs))
        .then_some(row)
    })
}
