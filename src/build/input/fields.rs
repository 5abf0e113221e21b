//! The columns of a table, and those that a request takes.

use std::path::PathBuf;

use hopfeed_schema::{Header, quoted};
use serde::{Deserialize, Serialize};

use super::Request;
use crate::spec::{Found, Selection, is_index};
use crate::{BuildError, Result};

/// A table's [`Header`], with the file that it is from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fields {
    pub path: PathBuf,
    pub width: usize,
    /// Empty without a header.
    pub names: Vec<String>,
    pub constants: Vec<String>,
}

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

    pub fn header(&self) -> Header<'_> {
        Header {
            width: self.width,
            names: &self.names,
            constants: &self.constants,
        }
    }

    /// See [`Header::selector`].
    pub fn selector(&self) -> impl Fn(&Selection) -> Result<Vec<usize>> {
        let select = self.header().selector();
        move |selection| select(selection).map_err(|problem| BuildError::file(&self.path, problem))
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
}
