//! Which columns hold a table's ids, where the spec does not say.
//!
//! They are found by their names, and by position only where nothing speaks against it. A wrong
//! guess would give another graph, so any doubt is an error that names the setting.

use std::collections::BTreeSet;

use crate::quoted;

const IDS: [&str; 4] = ["id", "nid", "node", "vertex"];
const SOURCES: [&str; 3] = ["src", "source", "from"];
const TARGETS: [&str; 6] = ["dst", "target", "to", "dest", "destination", "tgt"];
/// What may follow one of those, as in `FromNodeId`.
const ENDINGS: [&str; 6] = ["id", "node", "nodeid", "vertex", "idx", "index"];
/// Each of these has other meanings, so they count only together.
const PAIRS: [[&str; 2]; 10] = [
    ["head", "tail"],
    ["subject", "object"],
    ["origin", "destination"],
    ["sender", "receiver"],
    ["sender", "recipient"],
    ["u", "v"],
    ["h", "t"],
    ["s", "o"],
    ["node1", "node2"],
    ["id1", "id2"],
];
const ROW_NUMBERS: [&str; 7] = ["id", "index", "idx", "edgeid", "eid", "rowid", "level0"];
const PARQUET_INDEX: &str = "__index_level_";
const VALUES: &str = "relation rel relationid relid relationship predicate type etype edgetype \
    kind label weight score rating value amount time timestamp ts date datetime year split";

/// What a column of ids is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Id,
    Source,
    Target,
}

impl Role {
    pub fn setting(self) -> &'static str {
        match self {
            Self::Id => "--id-column (`id` in a spec)",
            Self::Source => "--source-column (`source` in a spec)",
            Self::Target => "--target-column (`target` in a spec)",
        }
    }

    pub fn is_usual(self, name: &str) -> bool {
        let name = plain(name);
        let is_end = |stems: &[&str], neo4j: &str| {
            let after_id = name.strip_prefix("id").unwrap_or(&name);
            stems.iter().any(|stem| is_form_of(after_id, stem))
                || name != neo4j && is_form_of(&name, neo4j)
        };
        match self {
            Self::Id => IDS.iter().any(|id| is_form_of(&name, id)),
            Self::Source => is_end(&SOURCES, "start"),
            Self::Target => is_end(&TARGETS, "end"),
        }
    }
}

/// Drops case, punctuation, and what graph databases add: `name:START_ID(Person)`, `src:String`.
fn plain(name: &str) -> String {
    let letters = |text: &str| text.replace(|letter: char| !letter.is_alphanumeric(), "");
    let name = name.to_lowercase();
    let (own, kind) = name.split_once(':').unwrap_or((&name, ""));
    match letters(kind.split(['(', '{']).next().unwrap_or(kind)) {
        kind if ["id", "startid", "endid"].contains(&&*kind) || own.is_empty() => kind,
        _ => letters(own),
    }
}

fn is_form_of(name: &str, stem: &str) -> bool {
    (name.strip_prefix(stem))
        .is_some_and(|ending| ending.is_empty() || stem.len() > 1 && ENDINGS.contains(&ending))
}

fn is_value(plain_name: &str) -> bool {
    VALUES.split_whitespace().any(|name| name == plain_name)
}

/// The names under which pandas saves an index that has none.
pub fn is_index(name: &str) -> bool {
    name.is_empty() || name.starts_with(PARQUET_INDEX) || name.starts_with("Unnamed: ")
}

/// A role to fill.
pub struct Wanted<'a> {
    pub role: Role,
    /// The column that the spec gives it.
    pub chosen: Option<usize>,
    /// Its node type, whose name is as good as a usual one.
    pub type_name: Option<&'a str>,
}

pub struct Found {
    pub columns: Vec<usize>,
    /// The next free column, if the target was taken by position.
    pub runner_up: Option<usize>,
}

pub struct IdSearch<'a> {
    pub wanted: Vec<Wanted<'a>>,
    /// Empty without a header.
    pub names: &'a [String],
    pub width: usize,
    /// The columns that are asked for as values.
    pub claimed: BTreeSet<usize>,
}

impl Wanted<'_> {
    fn is_named(&self, name: &str) -> bool {
        let is_of_type = |own: &str| is_form_of(&plain(name), &plain(own));
        self.role.is_usual(name) || self.type_name.is_some_and(is_of_type)
    }
}

impl IdSearch<'_> {
    /// Whether the names are a header's beyond doubt. `u` and `node1` could well be ids.
    pub fn has_usual_names(&self) -> bool {
        let has = |is_it: &dyn Fn(&str) -> bool| self.names.iter().any(|name| is_it(name));
        let has_pair = |pair: &[&str; 2]| {
            let is_word = |stem: &str| stem.len() > 1 && !stem.ends_with(['1', '2']);
            (pair.iter()).all(|stem| is_word(stem) && has(&|name| is_form_of(&plain(name), stem)))
        };
        let is_named = |wanted: &Wanted| has(&|name| wanted.is_named(name));
        !self.wanted.is_empty() && self.wanted.iter().all(is_named)
            || self.wanted.len() == 2 && PAIRS.iter().any(has_pair)
    }

    pub fn find(&self) -> Result<Found, String> {
        let (count, mut runner_up) = (self.wanted.len(), None);
        if self.width < count && self.wanted.iter().any(|end| end.chosen.is_none()) {
            return Err("an edge needs two cells; say what parts them with --delimiter".into());
        }
        let indices = self.names.iter().take_while(|name| is_index(name)).count();
        // Parquet has the index last.
        let is_last_index = |at: usize| {
            self.names
                .get(at)
                .is_some_and(|name| name.starts_with(PARQUET_INDEX))
        };
        let all: Vec<usize> = (indices..self.width)
            .filter(|&at| !is_last_index(at))
            .collect();
        let is_free = |at: &usize| !self.claimed.contains(at) || self.is_chosen(*at);
        let free: Vec<usize> = all.iter().copied().filter(is_free).collect();
        let leading = &all[..count.min(all.len())];

        let usual = |end: usize, name: &str| self.wanted[end].is_named(name);
        let of_pair =
            |pair: &[&str; 2]| self.by_name(&free, |end, name| is_form_of(&plain(name), pair[end]));
        // Ids that have both their usual names and their usual place may be stored as values too.
        let named = (self.by_name(&free, usual))
            .or_else(|| self.by_name(leading, usual))
            .or_else(|| PAIRS.iter().filter(|_| count == 2).find_map(of_pair));
        let columns = match named {
            Some(columns) => columns?,
            None => {
                let is_open = self.wanted.get(1).is_some_and(|end| end.chosen.is_none());
                let may_be_ids = |&at: &usize| {
                    !self
                        .names
                        .get(at)
                        .is_some_and(|name| is_value(&plain(name)))
                };
                runner_up = free.get(2).copied().filter(|at| is_open && may_be_ids(at));
                let place = |end: usize| match self.wanted[end].chosen {
                    Some(chosen) => Ok(chosen),
                    None => (self.by_position(end, &free, leading))
                        .map_err(|doubt| format!("{doubt}; choose with {}", self.settings())),
                };
                (0..count).map(place).collect::<Result<_, _>>()?
            }
        };
        match columns[..] {
            [source, target] if source == target => {
                Err("one column is both ends; give --source-column and --target-column".into())
            }
            _ => Ok(Found { columns, runner_up }),
        }
    }

    fn is_chosen(&self, column: usize) -> bool {
        (self.wanted.iter()).any(|wanted| wanted.chosen == Some(column))
    }

    fn settings(&self) -> String {
        let open = self.wanted.iter().filter(|wanted| wanted.chosen.is_none());
        Vec::from_iter(open.map(|wanted| wanted.role.setting())).join(" and ")
    }

    /// `None` unless each role is chosen, or has a name within `pool`.
    fn by_name(
        &self,
        pool: &[usize],
        is_named: impl Fn(usize, &str) -> bool,
    ) -> Option<Result<Vec<usize>, String>> {
        let candidates = |(end, wanted): (usize, &Wanted)| {
            let fits = |&at: &usize| {
                !self.is_chosen(at) && self.names.get(at).is_some_and(|name| is_named(end, name))
            };
            let found = match wanted.chosen {
                Some(chosen) => vec![chosen],
                None => pool.iter().copied().filter(fits).collect(),
            };
            (!found.is_empty()).then_some(found)
        };
        let found: Vec<Vec<usize>> =
            (self.wanted.iter().enumerate().map(candidates)).collect::<Option<_>>()?;
        let firsts: Vec<usize> = found.iter().map(|columns| columns[0]).collect();
        Some(match found.iter().find(|columns| columns.len() > 1) {
            Some(columns) if !pool.starts_with(&firsts) => Err(format!(
                "both {} and {} could be meant; choose with {}",
                quoted(&self.names[columns[0]]),
                quoted(&self.names[columns[1]]),
                self.settings()
            )),
            _ => Ok(firsts),
        })
    }

    /// The error says what speaks against the position.
    fn by_position(&self, end: usize, free: &[usize], leading: &[usize]) -> Result<usize, String> {
        let (wanted, count) = (&self.wanted[end], self.wanted.len());
        if wanted.role == Role::Id && self.names.first().is_some_and(|name| is_index(name)) {
            let doubt = "column 0 looks like an index saved by pandas, which may be the ids or not";
            return free.is_empty().then_some(0).ok_or(doubt.into());
        }
        let Some(&at) = free.get(end) else {
            return Err("the values and the index leave too few columns for the ids".into());
        };
        let has_spare = free.len() > count;
        if has_spare && !free.starts_with(leading) {
            return Err(
                "a first column is taken as a value, and several others could be ids".into(),
            );
        }
        let Some(name) = self.names.get(at).filter(|name| !wanted.is_named(name)) else {
            return Ok(at);
        };
        let others = || (free.iter().filter(|&&other| other != at)).map(|&at| &self.names[at]);
        let is_key = |&at: &usize| {
            let has_ending = |ending: &&str| self.names[at].ends_with(ending);
            ["_id", "Id", "ID"].iter().any(has_ending)
        };
        let is_meant = |other: &&String| {
            wanted.is_named(other)
                || self.has_twin(other, wanted.role) && !self.has_twin(name, wanted.role)
        };
        let doubt = match others().find(is_meant) {
            Some(other) => format!("but {} looks meant", quoted(other)),
            None if is_index(name) => "which has no name".into(),
            None if wanted.role == Role::Id || !has_spare && at == end => return Ok(at),
            None if ROW_NUMBERS.contains(&&*plain(name)) => "which looks like a row number".into(),
            None if is_value(&plain(name)) => "which looks like a value".into(),
            None if has_spare && free[..3].iter().all(is_key) => {
                "but three columns look like ids".into()
            }
            None => return Ok(at),
        };
        Err(format!(
            "ids default to column {at}, {}, {doubt}",
            quoted(name)
        ))
    }

    /// Whether the name is this role's half of a pair such as `from_address` and `to_address`.
    fn has_twin(&self, name: &str, role: Role) -> bool {
        let (own, opposite): (&[&str], &[&str]) = match role {
            Role::Id => return false,
            Role::Source => (&SOURCES, &TARGETS),
            Role::Target => (&TARGETS, &SOURCES),
        };
        let name = plain(name);
        let mut rests = own.iter().filter_map(|stem| name.strip_prefix(stem));
        let is_twin = |other: &String, rest: &str| {
            (plain(other).strip_suffix(rest)).is_some_and(|stem| opposite.contains(&stem))
        };
        rests.any(|rest| !is_value(rest) && self.names.iter().any(|other| is_twin(other, rest)))
    }
}

/// Whether the first rows, as source, target and runner-up, may be `head relation tail`.
pub fn may_be_triples(rows: &[Vec<String>], has_header: bool) -> bool {
    let distinct = |at: usize| BTreeSet::from_iter(rows.iter().map(|row| &*row[at]));
    let [first, second, third] = [0, 1, 2].map(distinct);
    let shared = |cells: &BTreeSet<&str>| cells.intersection(&first).count();
    let is_word = |cell: &&str| !cell.is_empty() && cell.parse::<f64>().is_err();
    if second.is_empty() || !second.iter().all(is_word) {
        // Numbers are weights far more often, so it takes many heads that recur as tails.
        return shared(&third) > 2 * second.len() + 10;
    }
    let is_like_first = third.iter().any(is_word) == first.iter().any(is_word);
    is_like_first && shared(&third) >= shared(&second) + usize::from(has_header)
}
