//! Finds the columns that `quantize` names, and refuses the copies that cannot be made.

use std::collections::{BTreeMap, BTreeSet};

use hopfeed_schema::split_of_mask;
use hopfeed_store::manifest::ColumnEntry;
use hopfeed_store::quantization::Quantization;
use hopfeed_store::{Dtype, row_bytes};
use serde::{Deserialize, Serialize};

use super::limits::require;
use super::{ColumnPlan, Owner, Plan};
use crate::spec::{Quantize, Spec};
use crate::{BuildError, Result};

/// What is to be done to one column.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copies {
    pub owner: Owner,
    pub column: String,
    /// Those that it lacks.
    pub to_write: Vec<Quantization>,
    /// The copy that takes the place of its rows.
    pub only: Option<Quantization>,
    /// The rows are those of a store, and not of an input that is still there.
    pub is_stored: bool,
    /// About what `to_write` takes.
    pub bytes: u64,
    /// How many more files the store will have.
    pub more_files: isize,
}

/// A type with the columns that it will have.
pub(super) struct TypeColumns<'a> {
    pub owner: Owner,
    pub name: String,
    /// Its reverse relation, with which it has to agree.
    pub reverse: Option<String>,
    /// An estimate.
    pub rows: u64,
    pub new: Vec<&'a ColumnPlan>,
    pub stored: &'a [ColumnEntry],
}

struct Candidate<'a> {
    of: &'a TypeColumns<'a>,
    name: &'a str,
    dtype: Dtype,
    width: usize,
    stored: Option<&'a ColumnEntry>,
}

impl Plan {
    pub(super) fn plan_copies(&self, spec: &Spec, partitions: usize) -> Result<Vec<Copies>> {
        let of_nodes = (self.nodes.iter().enumerate()).map(|(index, nodes)| TypeColumns {
            owner: Owner::Nodes(index),
            name: nodes.name.clone(),
            reverse: None,
            rows: self.estimated_count(nodes),
            new: nodes.columns.iter().collect(),
            stored: &[],
        });
        let of_edges = self.edges.iter().enumerate().map(|(index, edges)| {
            let input = &self.inputs[edges.input];
            let [source, target] = [edges.source, edges.target].map(|end| &self.nodes[end].name);
            TypeColumns {
                owner: Owner::Edges(index),
                name: format!("{source}/{}/{target}", edges.relation),
                reverse: edges.is_reversed.then(|| input.name.clone()),
                rows: input.rows * (1 + u64::from(input.undirected)),
                new: input.columns.iter().collect(),
                stored: &[],
            }
        });
        plan_copies(spec, &Vec::from_iter(of_nodes.chain(of_edges)), partitions)
    }
}

pub(super) fn plan_copies(
    spec: &Spec,
    types: &[TypeColumns],
    partitions: usize,
) -> Result<Vec<Copies>> {
    let asked = spec.copies();
    if asked.is_empty() {
        return Ok(Vec::new());
    }
    let candidates = Vec::from_iter(types.iter().flat_map(Candidate::all_of));
    let mut by_column = BTreeMap::<usize, Vec<Quantize>>::new();
    for (name, copy) in asked {
        for index in named(&candidates, &name)? {
            by_column.entry(index).or_default().push(copy);
        }
    }
    let plan = |(index, asked): (usize, Vec<Quantize>)| candidates[index].plan(&asked, partitions);
    let planned = by_column.into_iter().map(plan);
    planned.filter_map(Result::transpose).collect()
}

/// A name without a type stands for the new columns of that name, or else for the stored ones.
fn named(candidates: &[Candidate], given: &str) -> Result<Vec<usize>> {
    let (owner, name) = match given.rsplit_once('/') {
        Some((owner, name)) => (Some(owner), name),
        None => (None, given),
    };
    let is_owner = |of: &TypeColumns| {
        owner.is_none_or(|owner| of.name == owner || of.reverse.as_deref() == Some(owner))
    };
    let is_named = |column: &Candidate| column.name == name && is_owner(column.of);
    let mut found = Vec::from_iter((0..candidates.len()).filter(|&at| is_named(&candidates[at])));
    let is_new = |at: &usize| candidates[*at].stored.is_none();
    if owner.is_none() && found.iter().any(is_new) {
        found.retain(is_new);
    }
    require(!found.is_empty(), || {
        let fitting =
            (candidates.iter()).filter(|column| column.dtype.is_float() && column.width > 1);
        let names = Vec::from_iter(fitting.map(Candidate::full_name));
        format!(
            "--quantize names {given:?}, which is no node or edge column; those of several floats \
             a row are {names:?}"
        )
    })?;
    Ok(found)
}

impl<'a> Candidate<'a> {
    fn all_of(of: &'a TypeColumns<'a>) -> impl Iterator<Item = Self> {
        let column = move |name: &'a String, dtype, shape: &[u64], stored| Self {
            of,
            name,
            dtype,
            width: row_bytes(Dtype::Uint8, shape),
            stored,
        };
        let replaced: foldhash::HashSet<&String> = of.new.iter().map(|new| &new.name).collect();
        let kept = (of.stored.iter()).filter(move |old| !replaced.contains(&old.name));
        let kept = kept.map(move |old| column(&old.name, old.dtype, &old.row_shape, Some(old)));
        let new =
            (of.new.iter()).map(move |new| column(&new.name, new.dtype, &new.row_shape, None));
        kept.chain(new)
    }

    fn full_name(&self) -> String {
        format!("{}/{}", self.of.name, self.name)
    }

    /// `None` if the store has it all already.
    fn plan(&self, asked: &[Quantize], partitions: usize) -> Result<Option<Copies>> {
        let dtypes = BTreeSet::from_iter(asked.iter().map(|copy| copy.dtype));
        let only = asked.iter().find(|copy| copy.is_only).map(|of| of.dtype);
        let held = self.stored.map_or(&[][..], |column| &column.quantized);
        let is_held = |dtype: &Quantization| held.iter().any(|copy| copy.dtype == *dtype);
        let is_only_quantized = self.stored.is_some_and(ColumnEntry::is_only_quantized);
        for &dtype in &dtypes {
            let problem = match only {
                _ if self.stored.is_some_and(|column| column.frame.is_some()) => {
                    Some("it holds fitted features, and of a frame only embeddings can be".into())
                }
                Some(only) if only != dtype => Some(format!(
                    "{only}:only leaves it no other copy; ask for one dtype, or leave out :only"
                )),
                _ if is_only_quantized && !is_held(&dtype) => Some(format!(
                    "the store has it only in {}; add its rows again with --overwrite",
                    held[0].dtype
                )),
                // A later addition compares its splits with the rows of this one.
                Some(_) if split_of_mask(self.name).is_some() => {
                    Some("a split has to keep its rows; leave out :only".into())
                }
                _ => self.unfit_for(dtype),
            };
            if let Some(problem) = problem {
                let name = self.full_name();
                return Err(BuildError::invalid(format!(
                    "{name:?} cannot be quantized to {dtype}: {problem}"
                )));
            }
        }
        let to_write = Vec::from_iter(dtypes.into_iter().filter(|dtype| !is_held(dtype)));
        if to_write.is_empty() && (only.is_none() || is_only_quantized) {
            return Ok(None);
        }
        let files =
            |dtype: Quantization| (partitions + usize::from(dtype == Quantization::Int4)) as isize;
        let record_bytes = (to_write.iter()).map(|dtype| dtype.record_bytes(self.width) as u64);
        let own_files = self.stored.map_or(partitions, ColumnEntry::num_files) as isize;
        Ok(Some(Copies {
            owner: self.of.owner,
            column: self.name.into(),
            only,
            is_stored: self.stored.is_some(),
            bytes: self.of.rows * record_bytes.sum::<u64>(),
            more_files: match only {
                Some(only) => files(only) - own_files,
                None => to_write.iter().copied().map(files).sum(),
            },
            to_write,
        }))
    }

    fn unfit_for(&self, copy: Quantization) -> Option<String> {
        let (dtype, width) = (self.dtype, self.width);
        let problem = if !dtype.is_float() {
            format!("it holds {dtype}, and not floats; store it as floats")
        } else if width < 2 {
            "its rows do not have several values; store it in a smaller dtype".into()
        } else if !copy.shortens(dtype, width) {
            format!("its rows of {width} {dtype} would be no shorter; choose a smaller dtype")
        } else {
            return None;
        };
        Some(format!(
            "{problem}, or leave it out (TYPE/NAME names the column of one type)"
        ))
    }
}
