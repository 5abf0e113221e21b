//! The flags that `build` and `add` share: a plain graph's tables and columns, and the resources.

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Instant;

use bytesize::ByteSize;
use clap::ValueEnum;
use clap::builder::BoolishValueParser;
use hopfeed_bucket::redact_urls;
use hopfeed_build::spec::{
    Classes, ColumnSpec, Delimiter, EdgeSpec, Files, NodeSpec, Quantize, Quote, Reduction, Split,
};
use hopfeed_build::{BuildError, Options};
use hopfeed_store::Dtype;
use indexmap::IndexMap;

use super::cache::CacheFlag;
use super::{Outcome, info, summary};

pub const SOURCE_HELP: &str = "A FILE may be a folder or a glob, also at an s3://, gs:// or az:// \
    URL. A SOURCE is a file, or columns of the table by name or by position from 0: `label`, \
    `f1,f2` or `f1..f64`.";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Tables and columns")]
#[group(id = "tables", conflicts_with = "spec")]
pub struct Tables {
    /// A table with a row for each edge, or a .npy array of shape [2, E] or [E, 2]
    #[arg(long, value_name = "FILE", num_args = 1)]
    pub edges: Vec<PathBuf>,
    /// A table with a row for each node
    #[arg(long, value_name = "FILE", num_args = 1)]
    pub nodes: Vec<PathBuf>,
    /// A column with a row for each node, such as x=features.npy or y=label
    #[arg(long, value_name = "NAME=SOURCE", value_parser = named::<String>)]
    pub node_column: Vec<(String, String)>,
    /// A column with a row for each edge
    #[arg(long, value_name = "NAME=SOURCE", value_parser = named::<String>)]
    pub edge_column: Vec<(String, String)>,
    /// A column of the node table that says train, val or test; or NAME=FILE for NAME_mask from a
    /// list of ids; or NAME=0.1 for a random share
    #[arg(long, value_name = "SOURCE")]
    pub split: Vec<String>,
    /// The same for edges, where a FILE holds booleans
    #[arg(long, value_name = "SOURCE")]
    pub edge_split: Vec<String>,
    /// The seed of random splits
    #[arg(long, value_name = "N", default_value_t = 0)]
    split_seed: u64,
    /// The type to store a column as
    #[arg(long, value_name = "NAME=DTYPE", value_parser = named::<Dtype>)]
    dtype: Vec<(String, Dtype)>,
    /// The value of a column's missing values: empty cells, nulls, NaN, NA and the like
    #[arg(long, value_name = "NAME=VALUE", value_parser = named::<f64>)]
    fill: Vec<(String, f64)>,
    /// Number a column's distinct values and keep their names, even if they look like numbers
    #[arg(long, value_name = "NAME")]
    classes: Vec<String>,
    /// How --coalesce merges a column: sum, mean, min, max, first or last
    #[arg(long, value_name = "NAME=HOW", value_parser = named_reduction)]
    reduce: Vec<(String, Reduction)>,
    /// The column of --nodes with the ids [default: `id` or the like, or else the first]
    #[arg(long, value_name = "COLUMN", requires = "nodes")]
    id_column: Option<String>,
    /// Whether the first row of --edges is a header, where its cells do not tell
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), requires = "edges")]
    edges_header: Option<bool>,
    /// Whether the first row of --nodes is a header, where its cells do not tell
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), requires = "nodes")]
    nodes_header: Option<bool>,
    /// What parts the cells of text: `tab`, `space` (any run of spaces and tabs) or the characters
    /// themselves [default: as the first row shows]
    #[arg(long, value_name = "TEXT")]
    delimiter: Option<Delimiter>,
    /// What encloses a cell of text: a mark, `none`, or '\"' if a backslash escapes it [default: "]
    #[arg(long, value_name = "MARK")]
    quote: Option<Quote>,
    /// Whether a line that starts with # or % is a comment, where it could be a row
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new())]
    comments: Option<bool>,
}

impl Tables {
    pub fn specs(&self) -> Outcome<(NodeSpec, EdgeSpec)> {
        let files = |paths: &[PathBuf]| (!paths.is_empty()).then(|| Files::List(paths.to_vec()));
        let mut nodes = NodeSpec {
            file: files(&self.nodes),
            header: self.nodes_header,
            delimiter: self.delimiter.clone(),
            quote: self.quote,
            comments: self.comments,
            id: self.id_column.as_deref().map(Into::into),
            split: self.split_of(&self.split)?,
            ..NodeSpec::default()
        };
        let mut edges = EdgeSpec {
            file: files(&self.edges),
            header: self.edges_header,
            delimiter: self.delimiter.clone(),
            quote: self.quote,
            comments: self.comments,
            split: self.split_of(&self.edge_split)?,
            ..EdgeSpec::default()
        };
        for (columns, given) in [
            (&mut nodes.columns, &self.node_column),
            (&mut edges.columns, &self.edge_column),
        ] {
            for (name, source) in given {
                refuse_secrets(&format!("{name}={source}"))?;
                if columns.insert(name.clone(), column_of(source)).is_some() {
                    return Err(format!("the column {name:?} is given twice; rename one").into());
                }
            }
        }
        // The masks that --edge-split makes are no columns yet, and --reduce may name them.
        for (name, _) in &self.reduce {
            if name.ends_with("_mask") && !self.edge_split.is_empty() {
                edges.columns.entry(name.clone()).or_default();
            }
        }
        Ok((nodes, edges))
    }

    /// Applies the flags that name a column.
    pub fn refine<'a>(
        &self,
        types: impl Iterator<Item = &'a mut IndexMap<String, ColumnSpec>>,
    ) -> Outcome {
        let mut columns: Vec<(&String, &mut ColumnSpec)> = types.flatten().collect();
        let mut set = |flag: &str, name: &String, apply: &dyn Fn(&mut ColumnSpec)| {
            let named = columns.iter_mut().filter(|(other, _)| *other == name);
            match named.map(|(_, column)| apply(column)).count() {
                0 => Err(format!(
                    "{flag} names {name:?}, which is no node or edge column"
                )),
                _ => Ok(()),
            }
        };
        for (name, dtype) in &self.dtype {
            set("--dtype", name, &|column| column.dtype = Some(*dtype))?;
        }
        for (name, fill) in &self.fill {
            set("--fill", name, &|column| column.fill = Some(*fill))?;
        }
        for name in &self.classes {
            set("--classes", name, &|column| {
                column.classes = Some(Classes::Wanted(true))
            })?;
        }
        for (name, reduction) in &self.reduce {
            set("--reduce", name, &|column| column.reduce = Some(*reduction))?;
        }
        Ok(())
    }

    fn split_of(&self, sources: &[String]) -> Outcome<Split> {
        let mut split = Split {
            seed: self.split_seed,
            ..Split::default()
        };
        for source in sources {
            refuse_secrets(source)?;
            let is_repeated = match source
                .split_once('=')
                .map(|(name, value)| (name.into(), value))
            {
                None if column_of(source).file.is_some() => {
                    return Err(format!("name the split {source:?}, as in train={source}").into());
                }
                None => split.column.replace(source.as_str().into()).is_some(),
                Some((name, value)) => match value.parse() {
                    Ok(share) => split.shares.insert(name, share).is_some(),
                    Err(_) => split.files.insert(name, value.into()).is_some(),
                },
            };
            if is_repeated {
                return Err(format!("the split {source:?} repeats another; give each once").into());
            }
        }
        Ok(split)
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Quantized copies")]
pub struct Copies {
    /// Also store a column of floats as int8, int4, float16 or bfloat16; with :only, as in
    /// x=int8:only, store nothing else of it. TYPE/NAME is the column of one type
    #[arg(long, value_name = "NAME=DTYPE", value_parser = named_copy)]
    pub quantize: Vec<(String, Quantize)>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Resources, which change nothing in the store")]
pub struct Resources {
    /// The most memory to use, such as 512MB or 8GiB [default: 2GB, or half of what the process
    /// may use if that is less]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub memory: Option<u64>,
    /// Tasks that run at once [default: one a core, as far as the memory goes]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// A folder for temporary files [default: within the store]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// Start even if the disk seems too small
    #[arg(long)]
    skip_disk_check: bool,
    #[command(flatten)]
    cache: CacheFlag,
}

impl Resources {
    pub fn options(&self, overwrite: bool) -> Options {
        let affordable = hopfeed_engine::machine::MemoryLimits::of_this_process().usable() / 2;
        Options {
            memory: (self.memory).unwrap_or(Options::default().memory.min(affordable)),
            threads: self.threads,
            scratch: self.scratch.clone(),
            cache_dir: self.cache.cache_dir.clone(),
            overwrite,
            check_disk: !self.skip_disk_check,
            ..Options::default()
        }
    }
}

/// Runs a build, and closes with how its tables were read and what the store now holds.
pub fn report(store: &Path, build: impl FnOnce() -> Result<Vec<String>, BuildError>) -> Outcome {
    let started = Instant::now();
    let read = build()?;
    tracing::info!(
        "wrote {store:?} in {:.1} s",
        started.elapsed().as_secs_f64()
    );
    for line in read {
        writeln!(io::stdout(), "{line}")?;
    }
    summary::print(&info::of_store(store)?)
}

/// A signed URL holds a `=`, so its parts would be shown as the names of columns or splits.
fn refuse_secrets(source: &str) -> Outcome {
    match redact_urls(source) {
        shown if shown == source => Ok(()),
        shown => Err(format!("{shown:?} holds credentials; give those in variables").into()),
    }
}

/// On the command line, a path that exists is a file whatever its extension.
fn column_of(source: &str) -> ColumnSpec {
    match source.contains(['.', '/']) && Path::new(source).exists() {
        true => ColumnSpec::of_file(source),
        false => ColumnSpec::of_source(source),
    }
}

fn memory(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>()?.as_u64() {
        bytes if bytes < 10_000 => Err("that is under 10KB; give a unit, as in 2GB".into()),
        bytes => Ok(bytes),
    }
}

pub fn named<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let value = value.parse().map_err(|error: T::Err| error.to_string())?;
    Ok((name.into(), value))
}

/// A spec can give a column a name with `=`, which no dtype has.
fn named_copy(text: &str) -> Result<(String, Quantize), &'static str> {
    let (name, copy) = text.rsplit_once('=').ok_or("write it as NAME=DTYPE")?;
    Ok((name.into(), copy.parse()?))
}

fn named_reduction(text: &str) -> Result<(String, Reduction), String> {
    let (name, how) = named::<String>(text)?;
    Ok((name, Reduction::from_str(&how, true)?))
}
