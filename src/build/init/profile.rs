//! What the first rows of a table's columns hold. A column gets the stype that can read them.

use foldhash::HashSet;
use hopfeed_schema::{Feature, Values, category_kind};
use hopfeed_store::frame::{CategoryKind, Stype};

use crate::Result;
use crate::input::{Part, first_rows};
use crate::spec::is_index;

pub const SAMPLE_ROWS: usize = 10_000;
/// Integers with more values than this are taken for amounts.
const MOST_INTEGER_CATEGORIES: usize = 16;

pub struct ColumnProfile {
    pub name: String,
    /// Or why it can be no feature.
    pub stype: std::result::Result<Stype, String>,
    pub reason: String,
    pub has_missing: bool,
    /// It holds integers or text, or nothing but nulls.
    pub may_be_ids: bool,
    /// A few rows may repeat, which the build then names.
    pub is_nearly_unique: bool,
    pub is_unique: bool,
    /// Its timestamps are all at midnight.
    pub has_only_days: bool,
}

pub fn profile_columns(parts: &[Part]) -> Result<Vec<ColumnProfile>> {
    let columns = first_rows(parts, SAMPLE_ROWS)?.into_iter();
    let profile = |(name, sample): (String, Result<(Values, usize)>)| {
        let mut column = ColumnProfile {
            name,
            stype: Err("it has no value in these rows".into()),
            reason: String::new(),
            has_missing: false,
            may_be_ids: false,
            is_nearly_unique: false,
            is_unique: false,
            has_only_days: false,
        };
        match sample {
            Ok((values, rows)) => column.learn(&Sample { values, rows }),
            Err(error) => column.stype = Err(error.to_string()),
        }
        column
    };
    Ok(columns
        .filter(|(name, _)| !is_index(name))
        .map(profile)
        .collect())
}

struct Sample {
    values: Values,
    rows: usize,
}

fn feature(stype: Stype) -> Feature {
    Feature {
        name: String::new(),
        stype,
        separator: None,
    }
}

impl Sample {
    /// The distinct categories, and how many cells are there.
    fn categories(&self, stype: Stype) -> Option<(Vec<String>, usize)> {
        let (feature, mut names, mut cells) = (feature(stype), HashSet::default(), 0);
        for row in 0..self.rows {
            let found =
                feature.categories(&self.values, row, |name| _ = names.insert(name.to_owned()));
            cells += usize::from(found.ok()?);
        }
        Some((names.into_iter().collect(), cells))
    }

    /// How many cells are there.
    fn count(&self, stype: Stype) -> Option<usize> {
        let feature = feature(stype);
        let is_there = |row| {
            Some(usize::from(
                !feature.number(&self.values, row).ok()?.is_nan(),
            ))
        };
        (0..self.rows).map(is_there).sum()
    }

    /// The lengths of its lists, unless it has none with a fraction.
    fn lengths_of_floats(&self) -> Option<HashSet<usize>> {
        let (feature, mut numbers) = (feature(Stype::SequenceNumerical), Vec::new());
        let (mut lengths, mut has_fraction) = (HashSet::default(), false);
        for row in 0..self.rows {
            numbers.clear();
            let is_there = feature.numbers(&self.values, row, &mut numbers).ok()?;
            lengths.extend(is_there.then_some(numbers.len()));
            has_fraction |= numbers.iter().any(|number| number.fract().abs() > 0.0);
        }
        let has_labels = matches!(&self.values, Values::Lists(of) if of.items.is_typed_text());
        (has_fraction && !has_labels).then_some(lengths)
    }
}

impl ColumnProfile {
    fn learn(&mut self, sample: &Sample) {
        let mut guess =
            |stype: Stype, reason: String| (self.stype, self.reason) = (Ok(stype), reason);
        if let Some(cells @ 1..) = sample.count(Stype::Timestamp) {
            self.has_missing = cells < sample.rows;
            let of_time = feature(Stype::Timestamp);
            let mut seconds = (0..sample.rows).flat_map(|row| of_time.number(&sample.values, row));
            self.has_only_days = !seconds.any(|time| (time % 86_400.0).abs() > 0.0);
            return guess(Stype::Timestamp, "dates".into());
        }
        if let Some(lengths) = sample.lengths_of_floats() {
            return match Vec::from_iter(lengths)[..] {
                [length] => guess(Stype::Embedding, format!("lists of {length} floats")),
                _ => guess(Stype::SequenceNumerical, "lists of floats".into()),
            };
        }
        if let Some((names, 1..)) = sample.categories(Stype::Multicategorical) {
            return guess(
                Stype::Multicategorical,
                format!("lists of {} values", names.len()),
            );
        }
        let Some((names, cells)) = sample.categories(Stype::Categorical) else {
            if matches!(sample.values, Values::Text(_)) {
                guess(Stype::TextEmbedded, String::new());
            }
            return;
        };
        let kind = match sample.values.is_typed_text() {
            true => CategoryKind::Text,
            false => category_kind(&names),
        };
        let (distinct, repeats) = (names.len(), 2 * names.len() <= cells);
        let counted = format!("{distinct} distinct values in {cells}");
        match kind {
            _ if cells == 0 => {}
            CategoryKind::Bool => guess(Stype::Categorical, "booleans".into()),
            CategoryKind::Integer if repeats && distinct <= MOST_INTEGER_CATEGORIES => {
                guess(Stype::Categorical, format!("integers, {counted}"));
            }
            CategoryKind::Integer => guess(Stype::Numerical, format!("integers, {counted}")),
            _ if !sample.values.is_typed_text()
                && (kind == CategoryKind::Float || matches!(sample.values, Values::Numbers(_))) =>
            {
                guess(Stype::Numerical, "floats".into());
            }
            _ if repeats => guess(Stype::Categorical, format!("text, {counted}")),
            _ => guess(Stype::TextEmbedded, String::new()),
        }
        self.may_be_ids = matches!(kind, CategoryKind::Integer | CategoryKind::Text);
        self.is_unique = self.may_be_ids && distinct == sample.rows;
        self.is_nearly_unique = self.may_be_ids && 10 * distinct >= 9 * sample.rows;
    }
}
