//! Some rows of a column, in the one form that values of every format take.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use arrow_buffer::{Buffer, NullBuffer};
use hopfeed_store::{Dtype, Number};

use super::facts::is_null;

pub enum Values {
    Numbers(Numbers),
    /// A null is an empty cell.
    Text(Texts),
    /// Only where lists of any length were asked for.
    Lists(Lists),
    /// Every row is null, so there is no type or shape.
    Missing,
}

pub struct Numbers {
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    /// Little-endian and row-major.
    pub bytes: Buffer,
    /// One bit for each value.
    pub nulls: Option<NullBuffer>,
    /// The values are nanoseconds since 1970.
    pub is_timestamp: bool,
    /// They came with a time zone other than UTC.
    pub is_zoned: bool,
}

impl Numbers {
    pub fn width(&self) -> usize {
        self.row_shape.iter().product::<u64>() as usize
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<Number> {
        let is_null = (self.nulls.as_ref()).is_some_and(|nulls| nulls.is_null(index));
        (!is_null).then(|| self.dtype.read(&self.bytes[index * self.dtype.size()..]))
    }
}

pub struct Lists {
    pub items: Box<Values>,
    /// Where each row's items start, and where the last row's end.
    pub offsets: Vec<usize>,
    pub nulls: Option<NullBuffer>,
}

impl Lists {
    /// Those of a row's items. `None` if it is null.
    pub fn places(&self, row: usize) -> Option<Range<usize>> {
        let is_null = self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        (!is_null).then(|| self.offsets[row]..self.offsets[row + 1])
    }
}

/// Cells one after another.
pub struct Cells {
    text: String,
    starts: Vec<usize>,
}

impl Default for Cells {
    fn default() -> Self {
        Self {
            text: String::new(),
            starts: vec![0],
        }
    }
}

impl Cells {
    #[inline]
    pub fn push(&mut self, cell: &str) {
        self.text.push_str(cell);
        self.starts.push(self.text.len());
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + 8 * self.starts.len()
    }

    /// Reads the cells as rows of `width`.
    pub fn into_columns(self, width: usize) -> Vec<Values> {
        let cells = Rc::new(self);
        let column = |first: usize| Texts {
            cells: cells.clone(),
            first,
            step: width,
            is_typed: false,
            nulls: None,
        };
        (0..width).map(column).map(Values::Text).collect()
    }
}

pub struct Texts {
    cells: Rc<Cells>,
    first: usize,
    step: usize,
    /// The file says that these are strings, so none is a number or a mark for a missing value.
    pub is_typed: bool,
    /// Tells a null from an empty string, where the file does.
    nulls: Option<NullBuffer>,
}

impl Texts {
    pub fn typed(cells: Cells, nulls: Option<NullBuffer>) -> Self {
        Self {
            cells: cells.into(),
            first: 0,
            step: 1,
            is_typed: true,
            nulls,
        }
    }

    /// The same cell in every row.
    pub fn constant(cell: &str) -> Self {
        let mut cells = Cells::default();
        cells.push(cell);
        Self {
            step: 0,
            // Hive has a name of its own for a null.
            is_typed: is_null(cell),
            ..Self::typed(cells, cell.is_empty().then(|| NullBuffer::new_null(1)))
        }
    }

    #[inline]
    pub fn get(&self, row: usize) -> &str {
        let (Cells { text, starts }, index) = (&*self.cells, self.first + row * self.step);
        &text[starts[index]..starts[index + 1]]
    }

    /// The cell, unless it is a missing value.
    #[inline]
    pub fn present(&self, row: usize) -> Option<&str> {
        let is_missing = match &self.nulls {
            Some(nulls) => nulls.is_null(row * self.step),
            None => !self.is_typed && is_null(self.get(row)),
        };
        (!is_missing).then(|| self.get(row))
    }
}

impl Values {
    pub fn is_typed_text(&self) -> bool {
        matches!(self, Self::Text(texts) if texts.is_typed)
    }

    /// Whether a row of ids names nothing. An empty string cannot be an id.
    pub fn is_null_id(&self, row: usize) -> bool {
        match self {
            Self::Text(texts) => texts.present(row).is_none_or(str::is_empty),
            Self::Numbers(numbers) => numbers.get(row).is_none_or(Number::is_nan),
            Self::Lists(_) | Self::Missing => true,
        }
    }

    /// A float is a key that pandas has made of an integer.
    pub fn spell_id(&self, row: usize) -> Cow<'_, str> {
        let whole = match self {
            Self::Numbers(keys) if keys.dtype.is_float() => keys.get(row).and_then(Number::whole),
            _ => None,
        };
        whole.map_or_else(|| self.spell(row), |key| key.to_string().into())
    }

    /// About what the first rows take.
    pub fn bytes(&self, rows: usize) -> usize {
        match self {
            Self::Numbers(numbers) => rows * numbers.width() * numbers.dtype.size(),
            Self::Text(texts) => (0..rows).map(|row| texts.get(row).len()).sum(),
            Self::Lists(lists) => lists.items.bytes(lists.offsets[rows]),
            Self::Missing => 0,
        }
    }

    /// A row's first value as text, which is empty for a null.
    pub fn spell(&self, row: usize) -> Cow<'_, str> {
        match self {
            Self::Text(texts) => texts.get(row).into(),
            Self::Numbers(numbers) if numbers.width() > 0 => {
                let number = numbers.get(row * numbers.width());
                number.map_or("".into(), |number| number.to_string().into())
            }
            _ => "".into(),
        }
    }
}

/// What is wrong with a row of some values.
pub struct Misfit {
    pub row: usize,
    pub problem: String,
}
