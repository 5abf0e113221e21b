//! Counts a feature's categories in bounded memory, and orders them as pandas' `value_counts` does.
//!
//! Counts that outgrow their memory are written as a run in order of name. Merging the runs gives
//! each category's total, and only the most frequent are kept.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::PathBuf;

use foldhash::HashMap;
use hopfeed_schema::{Feature, MAX_CLASSES, category_kind, plain_category, quoted};
use hopfeed_store::frame::{CategoryKind, Statistics, Stype};

use super::observe::Observed;
use crate::plan::FeaturePlan;
use crate::spec::Categories;
use crate::work::{Cursor, Sink, Task};
use crate::{BuildError, Result};

/// An entry of the map beside its name, with the room that the map keeps free and needs to grow.
const BYTES_FOR_CATEGORY: usize = 192;

/// A row, and an item of its cell.
type Place = (u64, u64);

struct Tally {
    count: u64,
    first: Place,
    last_row: u64,
}

pub struct Counter<'a> {
    plan: &'a FeaturePlan,
    tallies: HashMap<Box<str>, Tally>,
    name_bytes: usize,
}

impl<'a> Counter<'a> {
    pub fn new(plan: &'a FeaturePlan) -> Self {
        Self {
            plan,
            tallies: HashMap::default(),
            name_bytes: 0,
        }
    }

    /// A category counts once in a row.
    #[inline]
    pub fn count(&mut self, name: &str, place: Place) {
        if let Some(tally) = self.tallies.get_mut(name) {
            tally.count += u64::from(std::mem::replace(&mut tally.last_row, place.0) != place.0);
            return;
        }
        let tally = Tally {
            count: 1,
            first: place,
            last_row: place.0,
        };
        self.name_bytes += name.len();
        self.tallies.insert(name.into(), tally);
    }

    pub fn bytes(&self) -> usize {
        self.name_bytes + BYTES_FOR_CATEGORY * self.tallies.len()
    }

    pub fn check_limit(&self) -> Result<()> {
        check_limit(self.plan, self.tallies.len())
    }

    /// Empties the counter, and returns the bytes that it wrote.
    pub fn write_run(&mut self, sink: &mut Sink) -> Result<u64> {
        let mut tallies = Vec::from_iter(self.tallies.drain());
        tallies.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        for (name, Tally { count, first, .. }) in &tallies {
            let head: Head = [name.len() as u64, *count, first.0, first.1];
            sink.write(bytemuck::bytes_of(&head))?;
            sink.write(name.as_bytes())?;
        }
        Ok((std::mem::take(&mut self.name_bytes) + size_of::<Head>() * tallies.len()) as u64)
    }
}

/// What comes before a name in a run: its length, its count and its first place.
type Head = [u64; 4];

fn check_limit(plan: &FeaturePlan, distinct: usize) -> Result<()> {
    if distinct <= MAX_CLASSES || plan.vocabulary.is_some() || plan.max_categories.is_some() {
        return Ok(());
    }
    Err(BuildError::invalid(format!(
        "the feature {:?} is over the limit of {MAX_CLASSES} categories; keep the most frequent \
         with `max_categories`, or choose another stype",
        plan.feature.name
    )))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Counted {
    name: String,
    count: u64,
    first: Place,
}

fn next_counted(run: &mut Cursor) -> Result<Option<Counted>> {
    if run.remaining() == 0 {
        return Ok(None);
    }
    let [length, count, row, item] = run.value::<Head>()?;
    let name = str::from_utf8(run.take(length as usize)?).map_err(|_| BuildError::ScratchLost)?;
    Ok(Some(Counted {
        name: name.into(),
        count,
        first: (row, item),
    }))
}

/// Visits each category once, with its total.
fn merge(mut runs: Vec<Cursor>, mut visit: impl FnMut(Counted) -> Result<()>) -> Result<()> {
    let mut heads = BinaryHeap::new();
    for (index, run) in runs.iter_mut().enumerate() {
        heads.extend(next_counted(run)?.map(|head| Reverse((head, index))));
    }
    let mut current: Option<Counted> = None;
    while let Some(Reverse((head, index))) = heads.pop() {
        heads.extend(next_counted(&mut runs[index])?.map(|head| Reverse((head, index))));
        match &mut current {
            Some(total) if total.name == head.name => {
                total.count += head.count;
                total.first = total.first.min(head.first);
            }
            _ => current.replace(head).map_or(Ok(()), &mut visit)?,
        }
    }
    current.map_or(Ok(()), visit)
}

/// A given vocabulary that does not fit its column would make the feature unknown in every row.
fn count_given(
    feature: &Feature,
    (given, has_text): (&Categories, bool),
    runs: Vec<Cursor>,
) -> Result<(Vec<String>, Vec<u64>)> {
    let refuse = |problem: String| {
        Err(BuildError::invalid(format!(
            "the feature {:?} {problem}",
            feature.name
        )))
    };
    let names: Vec<String> = match given {
        Categories::Codes(count) => (0..*count).map(|code| code.to_string()).collect(),
        Categories::Named(names) if has_text || feature.stype != Stype::Categorical => {
            names.clone()
        }
        Categories::Named(names) => names
            .iter()
            .map(|name| plain_category(name).into())
            .collect(),
    };
    let mut counts = HashMap::from_iter(names.iter().map(|name| (&**name, 0)));
    let mut unknown = None;
    merge(runs, |total| {
        match counts.get_mut(&*total.name) {
            Some(count) => *count = total.count,
            // PyTorch Frame's code for a missing value.
            None if total.name == "-1" => {}
            None => _ = unknown.get_or_insert(total.name),
        }
        Ok(())
    })?;
    match (given, unknown.as_deref().map(quoted)) {
        _ if counts.len() < names.len() => refuse("lists a category twice".into()),
        (Categories::Codes(count), Some(value)) => refuse(format!(
            "has {value}, which is no code below its `categories`, {count}"
        )),
        (_, Some(value)) if counts.values().all(|&count| count == 0) => refuse(format!(
            "has values such as {value}, and none of them is among its `categories`"
        )),
        _ => Ok((names.iter().map(|name| (name.clone(), counts[&**name]))).unzip()),
    }
}

/// There is a file and what was observed for each piece.
pub fn fit(
    task: &Task,
    plan: &FeaturePlan,
    files: &[PathBuf],
    pieces: &[&Observed],
) -> Result<Statistics> {
    let capacity = (task.budget).scratch_buffer(pieces.iter().map(|of| of.runs.len()).sum());
    let runs = files.iter().zip(pieces).flat_map(|(file, piece)| {
        (piece.runs.iter()).map(|bytes| Cursor::new(file.clone(), bytes.clone(), capacity))
    });
    let has_text = pieces.iter().any(|piece| piece.has_text);
    let (names, counts): (Vec<String>, Vec<u64>) = match &plan.vocabulary {
        Some(given) => count_given(&plan.feature, (given, has_text), runs.collect())?,
        None => {
            let (mut kept, mut distinct) = (BinaryHeap::new(), 0);
            merge(runs.collect(), |total| {
                distinct += 1;
                kept.push((Reverse(total.count), total.first, total.name));
                if plan.max_categories.is_some_and(|most| kept.len() > most) {
                    kept.pop();
                }
                check_limit(plan, distinct)
            })?;
            let ordered = kept.into_sorted_vec().into_iter();
            ordered.map(|(count, _, name)| (name, count.0)).unzip()
        }
    };
    Ok(Statistics::Categories {
        kind: match has_text {
            true => CategoryKind::Text,
            false => category_kind(&names),
        },
        names,
        counts,
    })
}
