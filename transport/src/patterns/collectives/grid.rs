//! The members of a job, laid out on a Cartesian grid.

use super::Group;
use crate::{Error, Transport};

/// Whether the last member along an axis has the first for its neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Periodic<const N: usize = 2> {
    /// Along no axis.
    No,
    /// Along every axis.
    Yes,
    /// Along the axes that are `true`.
    Along([bool; N]),
}

/// All members of the job, on a grid of `N` axes. The last coordinate changes fastest, so a row is consecutive members.
///
/// ```
/// use fabric_transport::{Collectives, Error, Grid, Periodic, Sum, Transport};
///
/// /// Sums over this member's row, on a grid that is as square as the job allows.
/// fn row_sum(port: &mut impl Transport, value: f64) -> Result<f64, Error> {
///     let grid = Grid::new(port, [0, 0], Periodic::No)?;
///     grid.row().over(port).all_reduce(value, Sum)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Grid<const N: usize = 2> {
    shape: [usize; N],
    coordinates: [usize; N],
    is_periodic: [bool; N],
    lines: Vec<Group>,
}

impl<const N: usize> Grid<N> {
    /// A grid of this shape. An extent of 0 is chosen, so that those are as equal as they can be, and the longest comes
    /// first. No message is sent.
    pub fn new(
        port: &impl Transport,
        shape: [usize; N],
        periodic: Periodic<N>,
    ) -> Result<Self, Error> {
        let members = port.info().members();
        let shape = complete(shape, members).ok_or_else(|| {
            Error::Usage(format!("{members} members cannot form a grid of {shape:?}"))
        })?;
        let is_periodic = match periodic {
            Periodic::No => [false; N],
            Periodic::Yes => [true; N],
            Periodic::Along(axes) => axes,
        };
        let mut grid = Self { shape, coordinates: [0; N], is_periodic, lines: Vec::new() };
        let me = port.info().index();
        grid.coordinates = std::array::from_fn(|axis| me / grid.stride(axis) % shape[axis]);
        for (axis, extent) in shape.into_iter().enumerate() {
            let stride = grid.stride(axis);
            let first = me - grid.coordinates[axis] * stride;
            grid.lines.push(Group::new(port, (0..extent).map(|step| first + step * stride))?);
        }
        Ok(grid)
    }

    /// How far apart neighbours along an axis are, as members.
    fn stride(&self, axis: usize) -> usize {
        self.shape[axis + 1..].iter().product()
    }

    /// The number of members along each axis.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// Where this member is.
    pub fn coordinates(&self) -> [usize; N] {
        self.coordinates
    }

    /// The member at these coordinates, unless they are off the grid.
    pub fn member_at(&self, coordinates: [usize; N]) -> Option<usize> {
        let step = |member: usize, axis: usize| {
            (coordinates[axis] < self.shape[axis])
                .then(|| member * self.shape[axis] + coordinates[axis])
        };
        (0..N).try_fold(0, step)
    }

    /// The member that is so many steps away along each axis, unless that is past an edge which is not periodic.
    pub fn neighbour(&self, steps: [isize; N]) -> Option<usize> {
        let mut coordinates = self.coordinates;
        for (axis, coordinate) in coordinates.iter_mut().enumerate() {
            let extent = self.shape[axis];
            *coordinate = match self.is_periodic[axis] {
                true => (*coordinate + steps[axis].rem_euclid(extent as isize) as usize) % extent,
                false => coordinate.checked_add_signed(steps[axis])?,
            };
        }
        self.member_at(coordinates)
    }

    /// The members that differ from this one only along an axis, in the order of that coordinate.
    ///
    /// # Panics
    /// If `axis` is not below `N`.
    pub fn line(&self, axis: usize) -> &Group {
        &self.lines[axis]
    }
}

impl Grid<2> {
    /// This member's row. A position in it is the second coordinate.
    pub fn row(&self) -> &Group {
        self.line(1)
    }

    /// This member's column. A position in it is the first coordinate.
    pub fn column(&self) -> &Group {
        self.line(0)
    }
}

/// The shape with each 0 filled in, if it can have this many members.
fn complete<const N: usize>(mut shape: [usize; N], members: usize) -> Option<[usize; N]> {
    let given = shape
        .iter()
        .filter(|&&extent| extent > 0)
        .try_fold(1usize, |product, &extent| product.checked_mul(extent))?;
    let open: Vec<_> = shape.iter_mut().filter(|extent| **extent == 0).collect();
    let factors = evenest_factors(
        members.is_multiple_of(given).then_some(members / given)?,
        open.len(),
        usize::MAX,
    )?;
    open.into_iter().zip(factors).for_each(|(extent, factor)| *extent = factor);
    Some(shape)
}

/// So many factors of `product`, largest first and none above `most`, of which the largest is as small as it can be.
fn evenest_factors(product: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    (1..=product.min(most)).filter(|&first| product.is_multiple_of(first)).find_map(|first| {
        let rest = evenest_factors(product / first, count - 1, first)?;
        Some([vec![first], rest].concat())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_extents_are_as_equal_as_they_can_be() {
        assert_eq!(complete([0, 0], 12), Some([4, 3]));
        assert_eq!(complete([0, 0], 7), Some([7, 1]));
        assert_eq!(complete([0, 0, 0], 16_384), Some([32, 32, 16]));
        assert_eq!(complete([0, 3, 0], 72), Some([6, 3, 4]));
        assert_eq!([complete([5, 0], 12), complete([2, 3], 12)], [None, None]);
    }
}
