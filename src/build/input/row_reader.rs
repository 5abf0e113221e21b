//! Reads the same rows of several tables, converted. Each table is parsed once.

use hopfeed_schema::Conversion;

use super::table::{InputTable, TableReader};
use crate::Result;

/// Some fields of a table, and what to make of them.
#[derive(Clone, Debug)]
pub struct Extract {
    pub table: usize,
    pub fields: Vec<usize>,
    pub conversion: Conversion,
}

pub struct RowReader<'a> {
    /// Each with the indices of its extracts.
    readers: Vec<(TableReader<'a>, Vec<usize>)>,
    extracts: Vec<Extract>,
    /// For each extract, the rows that were read last.
    pub outputs: Vec<Vec<u8>>,
}

impl<'a> RowReader<'a> {
    pub fn new(
        tables: &'a [InputTable],
        extracts: Vec<Extract>,
        row: u64,
        block_rows: usize,
    ) -> Self {
        let reader = |table: usize| {
            let own: Vec<usize> = (0..extracts.len())
                .filter(|&at| extracts[at].table == table)
                .collect();
            let fields = own
                .iter()
                .flat_map(|&at| extracts[at].fields.iter().copied());
            (
                tables[table].reader(super::ascending(fields), row, block_rows),
                own,
            )
        };
        let used = super::ascending(extracts.iter().map(|extract| extract.table));
        Self {
            readers: used.into_iter().map(reader).collect(),
            outputs: vec![Vec::new(); extracts.len()],
            extracts,
        }
    }

    pub fn read(&mut self, rows: usize) -> Result<()> {
        self.outputs.iter_mut().for_each(Vec::clear);
        for (reader, own) in &mut self.readers {
            let mut left = rows;
            while left > 0 {
                let block = reader.read(left)?;
                for &index in &*own {
                    let Extract {
                        fields, conversion, ..
                    } = &self.extracts[index];
                    let values = |field: &usize| {
                        &block.columns[reader.fields.partition_point(|other| other < field)]
                    };
                    let columns: Vec<_> = fields.iter().map(values).collect();
                    let label = |column: usize| reader.table.layout.fields.label(fields[column]);
                    (conversion.apply(&columns, block.rows, &label, &mut self.outputs[index]))
                        .map_err(|misfit| reader.error(&block, misfit))?;
                }
                left -= block.rows;
            }
        }
        Ok(())
    }
}
