//! Items that lie apart, such as a column of a matrix.

use crate::Error;

/// Picks the first `width` items of every `step`. A `usize` is a step with a width of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    /// The distance from one run of items to the next.
    pub step: usize,
    /// The length of a run.
    pub width: usize,
}

impl From<usize> for Stride {
    fn from(step: usize) -> Self {
        Self { step, width: 1 }
    }
}

impl Stride {
    /// A copy of the items that it picks, from the first of `items` on.
    pub fn pack<T: Copy>(self, items: &[T]) -> Result<Vec<T>, Error> {
        let mut packed = Vec::with_capacity(self.count_in(items.len())?);
        packed.extend(items.chunks(self.step).flat_map(|run| run.iter().take(self.width)));
        Ok(packed)
    }

    /// Puts `packed` in the first of the places that it picks.
    pub fn unpack<T: Copy>(self, packed: &[T], items: &mut [T]) -> Result<(), Error> {
        let room = self.count_in(items.len())?;
        if packed.len() > room {
            return Err(Error::Usage(format!(
                "{} items do not fit the {room} places of a stride",
                packed.len()
            )));
        }
        let places = items.chunks_mut(self.step).flat_map(|run| run.iter_mut().take(self.width));
        places.zip(packed).for_each(|(place, item)| *place = *item);
        Ok(())
    }

    /// How many of `len` items it picks.
    pub(super) fn count_in(self, len: usize) -> Result<usize, Error> {
        if !(1..=self.step).contains(&self.width) {
            return Err(Error::Usage(format!(
                "a stride has a width from 1 to its step, but this is {self:?}"
            )));
        }
        Ok(len / self.step * self.width + (len % self.step).min(self.width))
    }
}
