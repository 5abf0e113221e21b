//! The ids that nodes had in the input, searched in place.

use memmap2::Mmap;

use super::manifest::OriginalIdsEntry;
use super::rows::open_sized;
use super::{OpenFile, StoreError};

#[derive(Debug)]
pub struct OriginalIds {
    count: u32,
    /// Absent where a node's id is its number.
    listed: Option<Listed>,
}

#[derive(Debug)]
struct Listed {
    is_text: bool,
    text: Mmap,
    offsets: Mmap,
    order: Mmap,
}

impl OriginalIds {
    pub(super) fn open(
        entry: Option<&OriginalIdsEntry>,
        count: u32,
        open: &mut OpenFile,
    ) -> Result<Self, StoreError> {
        let listed = match entry {
            None => None,
            Some(entry) => Some(Listed {
                is_text: entry.is_text,
                text: open(&entry.text)?,
                offsets: open_sized(&entry.offsets, u64::from(count) + 1, 8, open)?,
                order: open_sized(&entry.order, count.into(), 4, open)?,
            }),
        };
        Ok(Self { count, listed })
    }

    pub fn is_text(&self) -> bool {
        self.listed.as_ref().is_some_and(|listed| listed.is_text)
    }

    /// The id of a node, which must exist.
    pub fn id(&self, number: u32) -> String {
        match &self.listed {
            None => number.to_string(),
            Some(listed) => String::from_utf8_lossy(listed.id(number)).into_owned(),
        }
    }

    pub fn number(&self, id: &str) -> Option<u32> {
        let Some(listed) = &self.listed else {
            let number = id.parse::<u32>().ok()?;
            return (number < self.count && number.to_string() == id).then_some(number);
        };
        let order: &[u32] = bytemuck::cast_slice(&listed.order);
        let rank = order.binary_search_by(|&number| listed.id(number).cmp(id.as_bytes()));
        rank.ok().map(|rank| order[rank])
    }
}

impl Listed {
    fn id(&self, number: u32) -> &[u8] {
        let offsets: &[u64] = bytemuck::cast_slice(&self.offsets);
        &self.text[offsets[number as usize] as usize..offsets[number as usize + 1] as usize]
    }
}
