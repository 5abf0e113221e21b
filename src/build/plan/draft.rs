//! Spells a spec out as the tables to read and the columns to take from each.

use std::path::Path;

use hopfeed_schema::{SPLITS, split_index, split_of_mask};
use hopfeed_store::Dtype;
use hopfeed_store::frame::Stype;
use indexmap::IndexMap;

use super::Draw;
use super::frames::{self, FeatureDraft};
use super::limits::require;
use super::parts::{self, SPLIT_COLUMN};
use crate::input::{self, ColumnRequest, Part, Purpose, Request, Signature, VALUE_COLUMN};
use crate::spec::{
    Classes, ColumnSpec, EdgeSpec, EmptyRows, Files, NodeSpec, Role, Selection, Spec, Split, Syntax,
};
use crate::{BuildError, Result};

/// Where RelBench's models look for a table's time.
const FRAME_TIME: &str = "time";

/// Whether the spec describes a whole graph, or columns for a store that exists. That of a
/// migration is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Build,
    Add,
    Migrate,
}

#[derive(Default)]
pub struct Draft {
    /// One of each for a table.
    pub requests: Vec<Request>,
    pub parts: Vec<Vec<Part>>,
    /// In the order of the spec.
    pub(super) nodes: Vec<TypeDraft>,
    pub(super) edges: Vec<TypeDraft>,
    /// The spec's files may be long gone.
    is_without_files: bool,
}

pub(super) struct TypeDraft {
    pub table: Option<usize>,
    pub columns: Vec<ColumnDraft>,
    pub features: Vec<FeatureDraft>,
}

pub(super) struct ColumnDraft {
    pub name: String,
    pub spec: ColumnSpec,
    pub source: Source,
    pub is_time: bool,
}

pub(super) enum Source {
    /// One of a table's requested columns. `ids` is the table that says whose each row is.
    Column {
        table: usize,
        column: usize,
        ids: Option<usize>,
    },
    /// A table of booleans, or of the ids that are true.
    Members(usize),
    Drawn(Draw),
}

/// What node types and edge types have in common.
struct Owner<'a> {
    file: Option<&'a Files>,
    request: Request,
    columns: &'a IndexMap<String, ColumnSpec>,
    split: &'a Split,
    time: Option<&'a String>,
    /// The table's rows may be in any order.
    is_keyed: bool,
    flag: &'static str,
}

impl Draft {
    pub fn new(spec: &Spec, goal: Goal) -> Result<Self> {
        Self::with_parts(spec, goal, Vec::new())
    }

    /// `parts` are those of another draft of the same spec, so that no folder is listed again.
    pub fn with_parts(spec: &Spec, goal: Goal, parts: Vec<Vec<Part>>) -> Result<Self> {
        Self {
            parts,
            ..Self::default()
        }
        .filled(spec, goal)
    }

    /// For a build that is over. Its tables have no parts.
    pub(super) fn without_files(spec: &Spec) -> Result<Self> {
        Self {
            is_without_files: true,
            ..Self::default()
        }
        .filled(spec, Goal::Build)
    }

    fn filled(self, spec: &Spec, goal: Goal) -> Result<Self> {
        let mut draft = self;
        for (name, nodes) in &spec.nodes {
            let drafted = draft.add_nodes(spec, (name, nodes), goal)?;
            draft.nodes.push(drafted);
        }
        for (name, edges) in &spec.edges {
            let drafted = draft.add_edges(spec, (name, edges), goal)?;
            draft.edges.push(drafted);
        }
        let types = draft.nodes.iter_mut().chain(&mut draft.edges);
        for time in types.flat_map(|of| &mut of.columns).filter(|of| of.is_time) {
            time.spec.in_seconds = spec.times_in_seconds();
        }
        // A plain graph's batch has the masks of nodes and of edges side by side.
        if let ([nodes], [edges]) = (&draft.nodes[..], &mut draft.edges[..])
            && spec.nodes[0].foreign_keys.is_empty()
        {
            let is_taken = |name: &String| {
                name.ends_with("_mask") && nodes.columns.iter().any(|other| other.name == *name)
            };
            if edges.columns.iter().any(|column| is_taken(&column.name)) {
                let masks = edges
                    .columns
                    .iter_mut()
                    .filter(|column| column.name.ends_with("_mask"));
                masks.for_each(|column| column.name.insert_str(0, "edge_"));
            }
            let has_twin = |column: &ColumnDraft| {
                column.is_time && nodes.columns.iter().any(|other| other.name == column.name)
            };
            let times = edges.columns.iter_mut().filter(|column| has_twin(column));
            times.for_each(|time| time.name.insert_str(0, "edge_"));
        }
        Ok(draft)
    }

    fn add_nodes(
        &mut self,
        spec: &Spec,
        (name, nodes): (&String, &NodeSpec),
        goal: Goal,
    ) -> Result<TypeDraft> {
        let has_file = nodes.file.is_some();
        require(
            if has_file {
                nodes.count.is_none()
            } else {
                nodes.id.is_none()
            },
            || format!("give the nodes {name:?} a `file` and its `id`, or a `count`"),
        )?;
        require(
            has_file || nodes.foreign_keys.is_empty() && nodes.stypes.is_none(),
            || format!("the nodes {name:?} need a `file` for their `foreign_keys` and `stypes`"),
        )?;
        let (mut columns, is_keyless) = (nodes.columns.clone(), nodes.is_keyless());
        for (feature, given) in nodes.features() {
            // Only a text shares its name with an embedding, which is its own.
            let column = Stype::Embedding.column_name(feature);
            require(
                given.stype == Stype::TextEmbedded || !columns.contains_key(&column),
                || format!("the feature {feature:?} is in both `stypes` and `columns`"),
            )?;
            if given.stype == Stype::Embedding {
                columns.insert(column, given.as_column(feature));
            }
        }
        let owner = Owner {
            file: nodes.file.as_ref(),
            request: Request {
                syntax: Syntax::new(&nodes.delimiter, nodes.quote, nodes.comments),
                header: nodes.header,
                header_flag: Some("--nodes-header"),
                ids: Vec::from_iter((!is_keyless).then(|| (Role::Id, nodes.id.clone()))),
                types: vec![name.clone()],
                keys: nodes
                    .foreign_keys
                    .keys()
                    .map(|key| (&**key).into())
                    .collect(),
                empty_rows: is_keyless.then_some(EmptyRows::Refused),
                ..Request::default()
            },
            columns: &columns,
            split: &nodes.split,
            time: nodes.time.as_ref(),
            is_keyed: goal == Goal::Add && !is_keyless,
            flag: "--nodes",
        };
        let mut drafted = self.add_type(&spec.folder, owner)?;
        if let Some(table) = drafted.table {
            drafted.features = frames::draft(nodes, &mut self.requests[table])?;
        }
        let time = drafted.columns.iter_mut().find(|column| column.is_time);
        if let Some(time) = time.filter(|_| spec.has_frames()) {
            time.name = FRAME_TIME.into();
        }
        Ok(drafted)
    }

    fn add_edges(
        &mut self,
        spec: &Spec,
        (name, edges): (&String, &EdgeSpec),
        goal: Goal,
    ) -> Result<TypeDraft> {
        require(
            edges.file.is_some() || goal == Goal::Add || self.is_without_files,
            || format!("the edges {name:?} have no `file`"),
        )?;
        for (column, given) in &edges.columns {
            require(given.id.is_none() && given.id_file.is_none(), || {
                format!(
                    "the edge column {column:?} cannot have an `id`; give a row for each edge, in order"
                )
            })?;
            require(
                given.reduce.is_none() || edges.coalesce || goal == Goal::Add,
                || format!("{column:?} has a reduction, but no edges are merged; pass --coalesce"),
            )?;
        }
        let has_ends = goal == Goal::Build
            || edges.source.is_some()
            || edges.target.is_some()
            || self.is_edge_list(&spec.folder, edges)?;
        let ends = [
            (Role::Source, edges.source.clone()),
            (Role::Target, edges.target.clone()),
        ];
        let (reductions, mut columns): (IndexMap<_, _>, IndexMap<_, _>) =
            (edges.columns.clone().into_iter()).partition(|(_, column)| column.is_only_reduction());
        if let Some(files) = edges
            .file
            .as_ref()
            .filter(|_| columns.is_empty() && goal == Goal::Build && !self.is_without_files)
            && let Some(matrix) = input::matrix_in(&self.next_parts(&spec.folder, files)?[0].path)?
            && matrix.has_values
        {
            let dtype = matrix.is_real.then_some(Dtype::Float32);
            columns.insert(
                "edge_weight".into(),
                ColumnSpec {
                    dtype,
                    ..ColumnSpec::of_source(VALUE_COLUMN)
                },
            );
        }
        let owner = Owner {
            file: edges.file.as_ref(),
            request: Request {
                syntax: Syntax::new(&edges.delimiter, edges.quote, edges.comments),
                types: name.split('/').step_by(2).map(Into::into).collect(),
                header: edges.header,
                header_flag: Some("--edges-header"),
                layout: edges.layout,
                drops_blanks: edges.drop_unknown,
                may_be_empty: edges.count == Some(0),
                expects_text_ids: spec.nodes.values().any(|nodes| nodes.text_ids),
                ids: if has_ends { ends.into() } else { Vec::new() },
                ..Request::default()
            },
            columns: &columns,
            split: &edges.split,
            time: edges.time.as_ref(),
            is_keyed: false,
            flag: "--edges",
        };
        let mut drafted = self.add_type(&spec.folder, owner)?;
        for (column, given) in &reductions {
            let names = [Some(column.as_str()), column.strip_prefix("edge_")];
            let made = (drafted.columns.iter_mut()).find(|made| names.contains(&Some(&made.name)));
            let problem =
                || format!("{column:?} has a reduction, but is no column of the edges {name:?}");
            made.ok_or_else(|| BuildError::invalid(problem()))?
                .spec
                .reduce = given.reduce;
        }
        // A draw by pair cannot steer around single edges.
        let is_given = |column: &&ColumnDraft| {
            split_of_mask(&column.name).is_some() && !matches!(column.source, Source::Drawn(_))
        };
        match drafted.columns.iter().find(is_given) {
            Some(given) if !edges.split.shares.is_empty() => Err(BuildError::invalid(format!(
                "a random split of the edges {name:?} would overlap {:?}; give all their splits as \
                 shares, or all as masks",
                given.name
            ))),
            _ => Ok(drafted),
        }
    }

    /// Whether the file of an addition is there for its ends, though it has no columns to name.
    fn is_edge_list(&mut self, folder: &Path, edges: &EdgeSpec) -> Result<bool> {
        let Some(files) = &edges.file else {
            return Ok(false);
        };
        let has_values = edges.split.column.is_some()
            || edges
                .columns
                .values()
                .any(|column| column.file.is_none() && !column.is_only_reduction());
        let format = input::format_of(&self.next_parts(folder, files)?[0].path)?;
        Ok(format == Signature::MatrixMarket || format == Signature::Npy && !has_values)
    }

    /// The parts of the table that is added next.
    fn next_parts(&mut self, folder: &Path, files: &Files) -> Result<&[Part]> {
        if self.parts.len() == self.requests.len() {
            let listed = (!self.is_without_files).then(|| parts::list(folder, files));
            self.parts.push(listed.transpose()?.unwrap_or_default());
        }
        Ok(&self.parts[self.requests.len()])
    }

    fn add_table(&mut self, folder: &Path, files: &Files, request: Request) -> Result<usize> {
        self.next_parts(folder, files)?;
        self.requests.push(request);
        Ok(self.requests.len() - 1)
    }

    fn add_id_table(&mut self, folder: &Path, files: &Files, syntax: &Syntax) -> Result<usize> {
        let ids = vec![(Role::Id, None)];
        self.add_table(
            folder,
            files,
            Request {
                ids,
                may_be_empty: true,
                is_list: true,
                syntax: syntax.clone(),
                ..Request::default()
            },
        )
    }

    fn add_type(&mut self, folder: &Path, owner: Owner) -> Result<TypeDraft> {
        let own = (owner.file).map(|files| self.add_table(folder, files, owner.request.clone()));
        let (own, syntax) = (own.transpose()?, &owner.request.syntax);
        let mut wanted: Vec<(String, ColumnSpec)> = owner.columns.clone().into_iter().collect();
        if let Some(time) = owner.time.filter(|time| !owner.columns.contains_key(*time)) {
            wanted.push((time.clone(), ColumnSpec::of_source(time)));
        }
        let by_file = matches!(owner.file, Some(Files::BySplit(_))).then(|| SPLIT_COLUMN.into());
        for selection in owner.split.column.iter().chain(&by_file) {
            wanted.extend(SPLITS.map(|split| (format!("{split}_mask"), mask_of(selection, split))));
        }

        let mut columns = Vec::new();
        for (name, spec) in wanted {
            let (table, ids) = match (&spec.file, own) {
                (Some(files), _) => {
                    let (table, ids) = self.add_side_table(folder, files, &spec, syntax)?;
                    (table, ids.or(own.filter(|_| owner.is_keyed)))
                }
                (None, Some(own))
                    if spec.column.is_some()
                        && spec.id.is_none()
                        && spec.id_file.is_none()
                        && spec.header.is_none()
                        && matches!(
                            (&spec.delimiter, spec.quote, spec.comments),
                            (None, None, None)
                        ) =>
                {
                    (own, owner.is_keyed.then_some(own))
                }
                (None, Some(_)) => {
                    let problem = format!(
                        "{name:?} needs a `file`, or a `column` and no `id`, `header`, `delimiter`, `quote` or `comments`"
                    );
                    return Err(BuildError::invalid(problem));
                }
                (None, None) => {
                    return Err(BuildError::invalid(format!(
                        "{name:?} does not come from a file of its own, and there is no table in {} \
                         (`file` in a spec) to take it from; the path of a file of unknown type starts with ./",
                        owner.flag
                    )));
                }
            };
            let requested = &mut self.requests[table].columns;
            requested.push(ColumnRequest {
                selection: spec.column.clone(),
                purpose: match spec.classes {
                    Some(Classes::Wanted(true)) => Purpose::Labels,
                    _ => Purpose::Values,
                },
            });
            let column = requested.len() - 1;
            columns.push(ColumnDraft {
                is_time: owner.time == Some(&name),
                name,
                spec,
                source: Source::Column { table, column, ids },
            });
        }
        for (split, path) in &owner.split.files {
            let table = self.add_id_table(folder, &Files::One(path.clone()), syntax)?;
            columns.push(mask(split, Source::Members(table)));
        }
        columns.extend(drawn_masks(owner.split)?);
        Ok(TypeDraft {
            table: own,
            columns,
            features: Vec::new(),
        })
    }

    /// Returns the table, and that of its ids if it has them.
    fn add_side_table(
        &mut self,
        folder: &Path,
        files: &Files,
        spec: &ColumnSpec,
        of_owner: &Syntax,
    ) -> Result<(usize, Option<usize>)> {
        let syntax = Syntax::new(&spec.delimiter, spec.quote, spec.comments).or(of_owner);
        let request = Request {
            syntax: syntax.clone(),
            header: spec.header,
            raw_is_bfloat16: spec.dtype == Some(Dtype::Bfloat16),
            ids: spec
                .id
                .iter()
                .map(|id| (Role::Id, Some(id.clone())))
                .collect(),
            ..Request::default()
        };
        let table = self.add_table(folder, files, request)?;
        match (&spec.id, &spec.id_file) {
            (None, Some(ids)) => Ok((table, Some(self.add_id_table(folder, ids, &syntax)?))),
            (Some(_), Some(_)) => Err(BuildError::invalid(
                "give a column `id` or `id_file`, not both",
            )),
            (id, None) => Ok((table, id.is_some().then_some(table))),
        }
    }
}

fn mask_of(selection: &Selection, split: &str) -> ColumnSpec {
    ColumnSpec {
        column: Some(selection.clone()),
        split: Some(split.into()),
        ..ColumnSpec::default()
    }
}

fn mask(split: &str, source: Source) -> ColumnDraft {
    let split = split.strip_suffix("_mask").unwrap_or(split);
    let usual = split_index(split).ok().flatten();
    ColumnDraft {
        name: format!("{}_mask", usual.map_or(split, |index| SPLITS[index])),
        spec: ColumnSpec::default(),
        source,
        is_time: false,
    }
}

/// The shares follow one another by name, so that their order in a spec changes nothing.
fn drawn_masks(split: &Split) -> Result<Vec<ColumnDraft>> {
    const ROUNDING: f64 = 1e-9;
    let shares = &split.shares;
    if !shares.values().all(|share| *share >= 0.0) || shares.values().sum::<f64>() > 1.0 + ROUNDING
    {
        let problem = format!("the shares {shares:?} must be from 0 to 1, and add up to at most 1");
        return Err(BuildError::invalid(problem));
    }
    let mut by_name = shares.clone();
    by_name.sort_keys();
    let before = |index: usize| match by_name.values().take(index).sum::<f64>() {
        sum if sum > 1.0 - ROUNDING => 1.0,
        sum => sum,
    };
    let draw = |name: &String| {
        let index = by_name.get_index_of(name).expect("the same names");
        Source::Drawn(Draw {
            seed: split.seed,
            share: before(index)..before(index + 1),
        })
    };
    Ok(shares.keys().map(|name| mask(name, draw(name))).collect())
}
