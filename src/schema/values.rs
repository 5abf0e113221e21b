//! Some rows of a column, in the one form that values of every format take.

use std::borrow::Cow;
use std::rc::Rc;

use arrow_buffer::{Buffer, NullBuffer};
use hopfeed_store::{Dtype, Number};

use super::facts::is_null;

pub enum Values {
    Numbers(Numbers),
    /// A null is an empty cell.
    Text(Texts),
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
}

impl Texts {
    pub fn typed(cells: Cells) -> Self {
        Self {
            cells: cells.into(),
            first: 0,
            step: 1,
            is_typed: true,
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
            ..Self::typed(cells)
        }
    }

    #[inline]
    pub fn get(&self, row: usize) -> &str {
        let (Cells { text, starts }, index) = (&*self.cells, self.first + row * self.step);
        &text[starts[index]..starts[index + 1]]
    }
}

impl Values {
    pub fn is_typed_text(&self) -> bool {
        matches!(self, Self::Text(texts) if texts.is_typed)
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
