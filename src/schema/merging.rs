//! What a column holds for edges that are merged, and for a loop that is added.

use std::cmp::Ordering;

use hopfeed_store::{Dtype, Number};

use crate::spec::Reduction;

#[derive(Clone, Copy)]
pub struct EdgeColumn<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub is_time: bool,
    pub has_classes: bool,
    /// How the spec says to merge duplicates.
    pub reduction: Option<Reduction>,
}

/// What a column does when its edges merge.
#[derive(Clone, Copy, Debug)]
pub enum MergeRule {
    Stated(Reduction),
    /// Measures add up, as in PyG.
    Sum,
    /// A label, a mask or a time stays if all edges agree on it.
    Agree,
    /// A whole weight may count something or label something.
    Ask,
}

impl EdgeColumn<'_> {
    pub fn merge_rule(self) -> MergeRule {
        let name = self.name.to_lowercase();
        let has_word = |words: &[&str]| name.split('_').any(|word| words.contains(&word));
        let is_label = self.is_time
            || has_word(&["y", "label", "labels", "type", "mask", "time", "timestamp"]);
        match (self.reduction, self.dtype.is_float()) {
            (Some(stated), _) => MergeRule::Stated(stated),
            (_, true) if !is_label => MergeRule::Sum,
            (_, false) if !is_label && has_word(&["weight", "weights", "count"]) => MergeRule::Ask,
            _ => MergeRule::Agree,
        }
    }

    /// Why there is no one right way to merge two edges, and the reductions to choose from. A sum
    /// that `spans_time` would show a seed the events that come after it.
    #[inline]
    pub fn objection(
        self,
        rule: MergeRule,
        differs: impl FnOnce() -> bool,
        spans_time: bool,
    ) -> Option<(&'static str, &'static str)> {
        const ANY: &str = "first, last, min, max, sum or mean";
        match rule {
            MergeRule::Stated(_) => None,
            MergeRule::Sum => {
                spans_time.then_some(("are events at several times, with values of", ANY))
            }
            MergeRule::Ask => Some(("have the integers", "sum, mean, min, max, first or last")),
            MergeRule::Agree => differs().then(|| match self.name.ends_with("_mask") {
                _ if self.is_time => (
                    "differ in the time",
                    "max, so that no later event is seen early, or min",
                ),
                true => (
                    "differ in",
                    "first, min or max, and likewise for the other masks",
                ),
                false => ("differ in", ANY),
            }),
        }
    }

    /// An added loop has weight one as in PyG, is older than any seed, and is never held out.
    pub fn push_loop_row(self, width: usize, out: &mut Vec<u8>) {
        let value = match self.dtype {
            dtype if self.is_time => dtype.lowest(),
            dtype if self.has_classes => {
                Number::Integer(dtype.lowest().whole().map_or(-1, |lowest| lowest.max(-1)))
            }
            Dtype::Bool => Number::Integer((self.name.ends_with("train_mask")).into()),
            _ => Number::Integer(1),
        };
        for _ in 0..width {
            (self.dtype.append(value, out)).expect("the value is of the type");
        }
    }

    pub fn numbers(self, row: &[u8]) -> impl Iterator<Item = Number> {
        let dtype = self.dtype;
        (row.chunks_exact(dtype.size())).map(move |bytes| dtype.read(bytes))
    }
}

impl MergeRule {
    #[inline]
    pub fn combine(self, total: Number, next: Number) -> Number {
        use Reduction::{First, Last, Max, Mean, Min, Sum};
        let reduction = match self {
            Self::Stated(stated) => stated,
            Self::Sum => Sum,
            Self::Agree | Self::Ask => First,
        };
        let replaces = |better: Ordering| next.compare(total) == Some(better) || next.is_nan();
        match (reduction, total, next) {
            (Sum | Mean, Number::Integer(a), Number::Integer(b)) => Number::Integer(a + b),
            (Sum | Mean, ..) => Number::Float(total.float() + next.float()),
            (Min, ..) if replaces(Ordering::Less) => next,
            (Max, ..) if replaces(Ordering::Greater) => next,
            (Last, ..) => next,
            _ => total,
        }
    }

    /// The value of `count` edges that have been combined into `total`.
    #[inline]
    pub fn finish(self, total: Number, count: u64) -> Number {
        match (self, total) {
            // Rounded down, as in PyG.
            (Self::Stated(Reduction::Mean), Number::Integer(sum)) => {
                Number::Integer(sum.div_euclid(count.into()))
            }
            (Self::Stated(Reduction::Mean), Number::Float(sum)) => {
                Number::Float(sum / count as f64)
            }
            _ => total,
        }
    }
}
