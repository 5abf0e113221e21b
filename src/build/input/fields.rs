//! The columns of a table, and the ways to choose among them.

use std::path::PathBuf;

use foldhash::HashMap;
use hopfeed_schema::quoted;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::spec::{Found, Selection, is_index};
use crate::{BuildError, Result};

/// A **field** is a column's position: the files' own columns, and then the constants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fields {
    pub path: PathBuf,
    pub width: usize,
    /// Empty without a header.
    pub names: Vec<String>,
    pub constants: Vec<String>,
}

/// The fields with each name in lower case, and how each of them spells it.
type ByName<'a> = HashMap<String, Vec<(usize, &'a str)>>;

impl Fields {
    /// How a message refers to the field.
    pub fn label(&self, field: usize) -> String {
        let name = match field.checked_sub(self.width) {
            None => self.names.get(field),
            Some(constant) => self.constants.get(constant),
        };
        name.map_or(format!("column {field}"), |name| {
            format!("column {}", quoted(name))
        })
    }

    /// Gives a selection's fields. It indexes the names, so keep it for all selections.
    pub fn selector(&self) -> impl Fn(&Selection) -> Result<Vec<usize>> {
        let (mut by_name, own) = (ByName::default(), (0..).zip(&self.names));
        for (field, name) in own.chain((self.width..).zip(&self.constants)) {
            let alike = by_name.entry(name.trim().to_ascii_lowercase()).or_default();
            alike.push((field, name.trim()));
        }
        move |selection| self.select(&by_name, selection)
    }

    fn select(&self, by_name: &ByName, selection: &Selection) -> Result<Vec<usize>> {
        let mut fields = Vec::new();
        for text in &selection.0 {
            // A name may hold a comma or two dots.
            if let Ok(field) = self.find(by_name, text) {
                fields.push(field);
                continue;
            }
            for part in text.split(',') {
                let (first, last) = part.split_once("..").unwrap_or((part, part));
                let range = self.find(by_name, first)?..=self.find(by_name, last)?;
                if range.is_empty() {
                    let problem = format!("the columns {} run backwards", quoted(part));
                    return Err(BuildError::file(&self.path, problem));
                }
                fields.extend(range);
            }
        }
        Ok(fields)
    }

    pub fn select_one(&self, selection: &Selection) -> Result<usize> {
        match self.selector()(selection)?[..] {
            [field] => Ok(field),
            _ => Err(BuildError::file(
                &self.path,
                format!("ids come from one column, not from {:?}", selection.0),
            )),
        }
    }

    /// The fields of the request's roles.
    pub fn find_ids(&self, request: &Request) -> Result<Found> {
        if request.is_list {
            let (columns, runner_up) = (self.others(&[])?, None);
            let problem = format!(
                "has {} columns; a list has one id a row, and nothing else",
                columns.len()
            );
            let found = (columns.len() == 1).then_some(Found { columns, runner_up });
            return found.ok_or(BuildError::file(&self.path, problem));
        }
        let chosen = (request.ids.iter())
            .map(|(_, chosen)| chosen.as_ref().map(|it| self.select_one(it)).transpose());
        let mut search = request.id_search(&self.names, &chosen.collect::<Result<Vec<_>>>()?);
        search.width = self.width;
        let select = self.selector();
        for selection in request.claimed() {
            search.claimed.extend(select(selection)?);
        }
        (search.find()).map_err(|problem| BuildError::file(&self.path, problem))
    }

    /// The fields that a column takes by default: all but the ids, and an index that pandas has saved.
    pub fn others(&self, ids: &[usize]) -> Result<Vec<usize>> {
        let is_value = |field: &usize| {
            !ids.contains(field) && !self.names.get(*field).is_some_and(|name| is_index(name))
        };
        match Vec::from_iter((0..self.width).filter(is_value)) {
            others if others.is_empty() => {
                Err(BuildError::file(&self.path, "has no column but its ids"))
            }
            others => Ok(others),
        }
    }

    fn find(&self, by_name: &ByName, name: &str) -> Result<usize> {
        let (name, names) = (name.trim(), &self.names);
        let alike = || {
            by_name
                .get(&name.to_ascii_lowercase())
                .into_iter()
                .flatten()
        };
        // Case counts only where it has to, as in SQL.
        let is_exact = alike().any(|&(_, other)| other == name);
        let mut named =
            alike().filter_map(|&(field, other)| (other == name || !is_exact).then_some(field));
        // Where names are numbers, a number is always a name.
        let has_positions = || names.iter().all(|name| name.parse::<usize>().is_err());
        let own = named.next();
        let twin = named.next().filter(|&twin| twin < self.width);
        let problem = match (own, twin, name.parse()) {
            (Some(field), None, _) => return Ok(field),
            (None, _, Ok(position)) if position < self.width && has_positions() => {
                return Ok(position);
            }
            (Some(_), Some(_), _) => {
                format!(
                    "several columns are named {}; give a position",
                    quoted(name)
                )
            }
            _ if names.is_empty() => format!(
                "no column {}; without a header, give a position from 0 to below {}",
                quoted(name),
                self.width
            ),
            _ => {
                let first: Vec<String> = names.iter().take(20).map(|name| quoted(name)).collect();
                format!(
                    "no column {}; the header starts [{}]",
                    quoted(name),
                    first.join(", ")
                )
            }
        };
        let hint = name
            .contains(['.', '/'])
            .then_some("; if it is a file, start its path with ./");
        Err(BuildError::file(&self.path, problem + hint.unwrap_or("")))
    }
}
