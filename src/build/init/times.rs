//! Guesses which column says when a table's row became known.

use hopfeed_store::frame::Stype;

use super::profile::ColumnProfile;
use super::string;

/// A time with one of these in its name is seldom that one.
const OTHER_TIMES: [&str; 9] = [
    "birth", "born", "dob", "updat", "modif", "expir", "delet", "last", "due",
];
/// These are the time only where there is no other.
const LATER_TIMES: [&str; 7] = [
    "cancel", "ship", "deliver", "clos", "return", "refund", "complet",
];

fn is_named(column: &ColumnProfile, words: &[&str]) -> bool {
    let name = column.name.to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// The likeliest comes first. A day or a month would show a row before its time.
pub fn candidates(columns: &[ColumnProfile]) -> Vec<&ColumnProfile> {
    let is_likely =
        |of: &&ColumnProfile| of.stype == Ok(Stype::Timestamp) && !is_named(of, &OTHER_TIMES);
    let mut likely = Vec::from_iter(columns.iter().filter(is_likely));
    likely.sort_by_key(|of| {
        let is_later = is_named(of, &LATER_TIMES);
        (
            is_later,
            of.has_only_days,
            of.has_missing,
            !is_named(of, &["creat"]),
        )
    });
    likely
}

/// What a table's section says about its time.
pub fn lines(columns: &[ColumnProfile]) -> String {
    let names = |columns: &[&ColumnProfile]| {
        Vec::from_iter(columns.iter().map(|of| string(&of.name))).join(" or ")
    };
    let likely = candidates(columns);
    let Some((time, others)) = likely.split_first() else {
        let may_be = |of: &&ColumnProfile| {
            is_named(of, &["time", "date", "_at"]) && !is_named(of, &OTHER_TIMES)
        };
        let none = "# guess: no time, so every seed sees all of these rows";
        return match &Vec::from_iter(columns.iter().filter(may_be))[..] {
            [] => none.into(),
            named => format!(
                "{none}. Is it {}? A time is a number, or a date such as 2024-01-31.",
                names(named)
            ),
        };
    };
    let name = string(&time.name);
    let mut lines = format!("time = {name}  # guess: when a row became known");
    if !others.is_empty() {
        lines += &format!(". It may also be {}.", names(others));
    }
    if time.has_missing {
        lines += &format!(
            "\n# It has nulls. For every seed to see those rows, write these two lines in its place:\n\
             # time = \"time\"\n# columns.time = {{ column = {name}, fill = 0 }}"
        );
    }
    lines
}
