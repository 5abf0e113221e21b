//! Gives later rows their node numbers, and puts their columns in that order.

use foldhash::HashMap;
use hopfeed_store::schema::IdOrigin;
use hopfeed_store::{MAX_NODES, NewNodes, NodeType, StoreReader};

use super::columns::ColumnReader;
use super::target::{Target, check_disjoint};
use super::{Converter, Failure, Mode, Owner, Refused};
use crate::{are_other_units, quoted};

/// The nodes of one type, stored and new.
pub(super) struct Numbering<'a> {
    pub stored: &'a NodeType,
    pub new: NewNodes,
    /// The new nodes by their keys.
    numbers: HashMap<Box<[u8]>, u32>,
    /// The node of each row of the type's table.
    pub of_rows: Vec<u32>,
}

impl Numbering<'_> {
    #[inline]
    pub fn find(&self, key: &[u8]) -> Option<u32> {
        (self.stored.original_ids.find(key)).or_else(|| self.numbers.get(key).copied())
    }

    pub fn push(&mut self, key: &[u8]) -> Result<u32, String> {
        let number = (self.stored.count.checked_add(self.new.num_added()))
            .filter(|&number| u64::from(number) < MAX_NODES)
            .ok_or_else(|| format!("one type can hold only {MAX_NODES} nodes"))?;
        self.new.push_key(key);
        self.numbers.insert(key.into(), number);
        Ok(number)
    }

    pub fn spell(&self, key: &[u8]) -> String {
        quoted(&self.stored.original_ids.kind().spell(key))
    }

    /// That of the next node, where ids count the rows.
    fn next_key(&self) -> [u8; 8] {
        let first = self.stored.original_ids.counted_from().unwrap_or(0);
        (first + i64::from(self.stored.count) + i64::from(self.new.num_added())).to_le_bytes()
    }
}

impl<'a> Converter<'a> {
    pub(super) fn number(&self, index: usize) -> Result<Numbering<'a>, Refused> {
        let (owner, own) = (Owner::Nodes(index), &self.nodes[index]);
        let rows = own
            .rows
            .or(own.columns.iter().find_map(|column| column.count));
        let mut numbering = Numbering {
            stored: &self.store.node_types[index],
            new: NewNodes::default(),
            numbers: HashMap::default(),
            of_rows: Vec::new(),
        };
        let Some(rows) = rows else {
            return Ok(numbering);
        };
        check_counts(owner, &own.columns, rows)?;
        numbering.numbers.reserve(rows);
        let is_numbered = (self.node_schema(index)).is_some_and(|of| of.ids == IdOrigin::Numbered);
        let Some(ids) = own.ids.first() else {
            if !is_numbered || self.mode == Mode::Update && own.rows.is_none() {
                return Err(owner.refuse_all("the columns need a table with their nodes' ids"));
            }
            for row in 0..rows {
                let number = numbering.push(&numbering.next_key());
                numbering
                    .of_rows
                    .push(number.map_err(|problem| owner.refuse(row, problem))?);
            }
            return Ok(numbering);
        };
        let mut updated = foldhash::HashSet::default();
        for (row, (key, is_null)) in ids.iter().enumerate() {
            let refuse = |problem: &str| {
                let id = numbering.spell(key);
                Err(owner.refuse(row, format!("the id {id} {problem}")))
            };
            let number = match numbering.find(key) {
                _ if is_null => {
                    return Err(owner.refuse(row, "the id is blank or null; fill it in"));
                }
                Some(number) if number >= numbering.stored.count || updated.contains(&number) => {
                    return refuse("is in an earlier row too; keep one of them");
                }
                Some(number) if self.mode == Mode::Update => {
                    updated.insert(number);
                    numbering.new.updated.push(number);
                    number
                }
                Some(_) if self.mode == Mode::Request => {
                    return refuse("is in the store already; leave its row out");
                }
                Some(_) => {
                    return refuse("is in the store already; pass --update to replace its row");
                }
                None if is_numbered && key != numbering.next_key() => {
                    let next = numbering.spell(&numbering.next_key());
                    return refuse(&format!(
                        "is not the next one, {next}; this type's ids count its rows"
                    ));
                }
                None => numbering
                    .push(key)
                    .map_err(|problem| owner.refuse(row, problem))?,
            };
            numbering.of_rows.push(number);
        }
        Ok(numbering)
    }

    pub(super) fn new_nodes<Reader: StoreReader + ?Sized>(
        &mut self,
        index: usize,
        Numbering {
            stored,
            mut new,
            of_rows,
            ..
        }: Numbering,
        reader: &Reader,
    ) -> Result<NewNodes, Failure<Reader::Error>> {
        let owner = Owner::Nodes(index);
        if new.is_empty() {
            return Ok(new);
        }
        self.start(owner);
        let (added, updated): (Vec<usize>, Vec<usize>) =
            (0..of_rows.len()).partition(|&row| of_rows[row] >= stored.count);
        // The ends of edges have made the nodes that have no row.
        let without_rows = new.num_added() as usize - added.len();
        let numbers = Vec::from_iter(new.updated.iter().map(|&node| u64::from(node)));
        let refuse = |(place, problem): (usize, String)| Refused {
            row: added.iter().chain(&updated).nth(place).copied(),
            ..owner.refuse_all(problem)
        };
        for mut column in std::mem::take(&mut self.nodes[index].columns) {
            let target = column.target;
            if (column.count.is_none() || without_rows > 0) && !self.is_optional(target) {
                let name = &target.entry.name;
                let problem = format!("there are new nodes, and no row of {name:?} for them");
                return Err(owner.refuse_all(problem).into());
            }
            let stored_rows = || {
                reader
                    .rows(&target.column.rows, &numbers)
                    .map_err(Failure::Reading)
            };
            if target.is_time {
                check_unit(owner, &column, reader)?;
                let (dtype, times) = (target.entry.dtype, stored_rows()?);
                let mut pairs = updated.iter().zip(times.chunks_exact(dtype.size()));
                let has_moved = |(row, time): &(&usize, &[u8])| {
                    dtype.order_key(column.row(**row)) != dtype.order_key(time)
                };
                if let Some((&row, _)) = pairs.find(has_moved) {
                    let problem = "an update cannot change a node's time, since the edges lie in its order; keep the time, or build again";
                    return Err(owner.refuse(row, problem).into());
                }
            }
            let mut rows = Vec::new();
            if column.count.is_none() {
                (0..new.num_added()).for_each(|_| target.push_missing_row(&mut rows));
                rows.extend(stored_rows()?);
            } else if updated.is_empty() && without_rows == 0 {
                rows = std::mem::take(&mut column.rows);
            } else {
                added.iter().for_each(|&row| rows.extend(column.row(row)));
                (0..without_rows).for_each(|_| target.push_missing_row(&mut rows));
                updated.iter().for_each(|&row| rows.extend(column.row(row)));
            }

            new.columns
                .push(column.finish(rows, self.mode).map_err(refuse)?);
        }
        check_disjoint(Target::all((self.store, self.schema), owner), &new.columns)
            .map_err(refuse)?;
        Ok(new)
    }
}

pub(super) fn check_counts(
    owner: Owner,
    columns: &[ColumnReader],
    rows: usize,
) -> Result<(), Refused> {
    let other = columns
        .iter()
        .find_map(|of| Some((of, of.count.filter(|&count| count != rows)?)));
    other.map_or(Ok(()), |(column, count)| {
        let name = &column.target.entry.name;
        Err(owner.refuse_all(format!(
            "there are {rows} rows, and {count} of {name:?}; it needs one each"
        )))
    })
}

/// Beside times in seconds, one in milliseconds would be in no seed's past.
pub(super) fn check_unit<Reader: StoreReader + ?Sized>(
    owner: Owner,
    times: &ColumnReader,
    reader: &Reader,
) -> Result<(), Failure<Reader::Error>> {
    let (entry, stored) = (times.target.entry, &times.target.column.rows);
    if entry.is_timestamp || entry.is_seconds || stored.count() == 0 {
        return Ok(());
    }
    let as_floats = |bytes: &[u8]| {
        Vec::from_iter(
            times
                .target
                .of_edges()
                .numbers(bytes)
                .map(|time| time.float()),
        )
    };
    let samples = reader.rows(stored, &[0, stored.count() / 2, stored.count() - 1]);
    let samples = as_floats(&samples.map_err(Failure::Reading)?);
    // The largest integer stands for the end of time in any unit.
    let is_odd = |&time: &f64| {
        let differs = |&other: &f64| are_other_units(time.min(other), time.max(other));
        time < i64::MAX as f64 && samples.iter().all(differs)
    };
    let given = as_floats(&times.rows);
    match given.iter().position(is_odd) {
        None => Ok(()),
        Some(row) => {
            let (time, other) = (given[row], samples[2]);
            let problem =
                format!("the time {time} is in another unit than the store's, such as {other}");
            Err(owner.refuse(row, problem).into())
        }
    }
}
