//! Gives nodes their numbers, and translates the ids of the input into them.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;

use rayon::prelude::*;

use super::header::is_number;
use super::table::Table;
use super::{Array, BuildError, OriginalIds};
use crate::store::MAX_NODES;

/// Text counts as an integer only when spelled the one plain way, so `007` is not `7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Id<'a> {
    Integer(i128),
    Text(&'a str),
}

impl<'a> From<&'a str> for Id<'a> {
    fn from(text: &'a str) -> Self {
        let is_padded = text != "0" && text.trim_start_matches('-').starts_with(['0', '+']);
        match text.parse() {
            Ok(integer) if !is_padded => Self::Integer(integer),
            _ => Self::Text(text),
        }
    }
}

impl fmt::Display for Id<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => integer.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

/// A list of ids in an input file.
#[derive(Clone, Copy)]
pub enum Ids<'a> {
    Column(&'a Table, usize),
    /// Every `step`th integer of an array, from `first` on.
    Strided {
        path: &'a Path,
        array: &'a Array,
        first: usize,
        step: usize,
        len: usize,
    },
}

impl<'a> Ids<'a> {
    fn len(self) -> usize {
        match self {
            Self::Column(table, _) => table.num_rows(),
            Self::Strided { len, .. } => len,
        }
    }

    #[inline]
    fn get(self, row: usize) -> Id<'a> {
        match self {
            Self::Column(table, column) => table.cell(row, column).into(),
            Self::Strided {
                array, first, step, ..
            } => Id::Integer((array.whole_number(first + row * step)).expect("an integer array")),
        }
    }

    fn filled(self, row: usize) -> Result<Id<'a>, BuildError> {
        match self.get(row) {
            Id::Text("") => Err(self.error(row, "the id is blank; fill it in".into())),
            id => Ok(id),
        }
    }

    fn error(self, row: usize, problem: String) -> BuildError {
        match self {
            Self::Column(table, _) => table.error(row, problem),
            Self::Strided { path, .. } => BuildError::Row {
                path: path.to_owned(),
                place: format!("index {row}"),
                problem,
            },
        }
    }
}

pub struct Numbering<'a> {
    pub count: u32,
    /// Absent where ids are row numbers.
    listed: Option<(Vec<Id<'a>>, HashMap<Id<'a>, u32>)>,
    /// Completes "the id is not ...".
    known_as: String,
}

impl<'a> Numbering<'a> {
    pub fn of_rows(count: u64, counted_by: &str) -> Result<Self, BuildError> {
        Ok(Self {
            count: node_count(count)?,
            listed: None,
            known_as: format!(
                "a row number from 0 to below {count}, the count of {counted_by}; other ids need \
                 a table of them in --nodes"
            ),
        })
    }

    pub fn of_table(table: &'a Table, column: usize) -> Result<Self, BuildError> {
        let ids = Ids::Column(table, column);
        let count = node_count(ids.len() as u64)?;
        let mut numbers = HashMap::with_capacity(ids.len());
        for row in 0..ids.len() {
            let id = ids.filled(row)?;
            if let Some(first) = numbers.insert(id, row as u32) {
                let (id, line) = (id.to_string(), table.line(first as usize));
                let problem = format!("the id {id:?} is on line {line} too; list each node once");
                return Err(ids.error(row, problem));
            }
        }
        let by_number: Vec<Id> = (0..ids.len()).map(|row| ids.get(row)).collect();
        let mut words = (0..ids.len()).filter(|&row| !is_number(table.cell(row, column)));
        if let (Some(row), None, 2..) = (words.next(), words.next(), count) {
            let id = table.cell(row, column);
            let doubt =
                format!("only the id {id:?} is text; if it is a total or a note, remove it");
            tracing::warn!("{}", ids.error(row, doubt));
        }
        let known_as = format!("in the node table {:?}; add it there", table.path);
        Ok(Self::listing(count, by_number, numbers, known_as))
    }

    /// The ids that occur, ascending. With no table to check them against, stray text among
    /// numbers is refused unless `trust_text` is set.
    pub fn of_occurring(ends: [Ids<'a>; 2], trust_text: bool) -> Result<Self, BuildError> {
        let mut seen = HashSet::new();
        let (mut has_number, mut first_word) = (false, None);
        for row in 0..ends[0].len() {
            for ids in ends {
                let id = ids.filled(row)?;
                if !seen.insert(id) || trust_text {
                    continue;
                }
                match id {
                    Id::Text(text) if !is_number(text) => {
                        first_word.get_or_insert((ids, row, text));
                    }
                    Id::Text(text) if text.contains('.') || text.to_lowercase().contains("e+") => {
                        let problem = format!(
                            "the id {text:?} looks like a float; write integers, or pass \
                             --text-ids to take ids as they are spelled"
                        );
                        return Err(ids.error(row, problem));
                    }
                    _ => has_number = true,
                }
            }
        }
        if let (true, Some((ids, row, text))) = (has_number, first_word) {
            let problem = format!(
                "the id {text:?} is text and others are numbers; remove the row, or pass \
                 --text-ids if it is an edge"
            );
            return Err(ids.error(row, problem));
        }
        let mut by_number: Vec<Id> = seen.into_iter().collect();
        if is_text(&by_number) {
            by_number.par_sort_by_cached_key(Id::to_string);
        } else {
            by_number.par_sort_unstable();
        }
        let count = node_count(by_number.len() as u64)?;
        let numbers = by_number.iter().copied().zip(0..count).collect();
        let known_as = "an end of any edge; list the nodes in --nodes, or pass --num-nodes".into();
        Ok(Self::listing(count, by_number, numbers, known_as))
    }

    fn listing(
        count: u32,
        by_number: Vec<Id<'a>>,
        numbers: HashMap<Id<'a>, u32>,
        known_as: String,
    ) -> Self {
        let are_rows = (by_number.iter().zip(0..)).all(|(&id, row)| id == Id::Integer(row));
        Self {
            count,
            listed: (!are_rows).then_some((by_number, numbers)),
            known_as,
        }
    }

    pub fn numbers(&self, ids: Ids) -> Result<Vec<u32>, BuildError> {
        const UNKNOWN: u32 = u32::MAX;
        let number = |id: Id| match (&self.listed, id) {
            (Some((_, numbers)), _) => numbers.get(&id).copied().unwrap_or(UNKNOWN),
            (None, Id::Integer(row)) if (0..self.count.into()).contains(&row) => row as u32,
            (None, _) => UNKNOWN,
        };
        let rows = (0..ids.len()).into_par_iter();
        let numbers: Vec<u32> = rows.map(|row| number(ids.get(row))).collect();
        let Some(row) = numbers.iter().position(|&number| number == UNKNOWN) else {
            return Ok(numbers);
        };
        let id = ids.filled(row)?.to_string();
        Err(ids.error(row, format!("the id {id:?} is not {}", self.known_as)))
    }

    pub fn original_ids(&self) -> Option<OriginalIds> {
        self.listed.as_ref().map(|(ids, _)| OriginalIds {
            is_text: is_text(ids),
            by_number: ids.iter().map(Id::to_string).collect(),
        })
    }
}

fn is_text(ids: &[Id]) -> bool {
    ids.iter().any(|id| matches!(id, Id::Text(_)))
}

fn node_count(count: u64) -> Result<u32, BuildError> {
    u32::try_from(count).map_err(|_| {
        BuildError::invalid(format!(
            "{count} nodes are more than the {MAX_NODES} that one type can hold"
        ))
    })
}
