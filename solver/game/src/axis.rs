//! Axes: for each count of stones, the quadrants that are the least of their four turns.

use std::sync::LazyLock;

use crate::quadrant::{self, Quadrant};

/// One entry of an axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) quadrant: Quadrant,
    /// Where the mirror image lies on the same axis: this entry, or its neighbour.
    pub(crate) twin: Place,
    /// The base-2 logarithm of how many of the four turns leave the quadrant as it is.
    pub(crate) log_repeats: u8,
}

/// Where a quadrant lies on its axis: it is `entry`, turned left `turns` times.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    pub(crate) entry: u16,
    pub(crate) turns: u8,
}

struct Tables {
    axes: Vec<Vec<Entry>>,
    places: Vec<Place>,
}

/// The number of values that [`id`] can take.
pub(crate) const IDS: usize = 100;

/// A small number that tells axes apart.
pub(crate) fn id([black, white]: [u8; 2]) -> usize {
    usize::from(10 * black + white)
}

fn least(quadrant: Quadrant) -> Quadrant {
    quadrant.turns().into_iter().fold(quadrant, Quadrant::min)
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let all = (0..quadrant::COUNT as u16).map(Quadrant);
    let mut minimal: Vec<_> = all.filter(|&q| q == least(q)).collect();
    // The order of the slice files. It makes neighbours of mirror pairs.
    minimal.sort_by_cached_key(|&q| {
        let twin = least(q.mirrored());
        (twin == q, q.min(twin), q)
    });

    let mut axes = vec![Vec::new(); IDS];
    let mut places = vec![Place::default(); quadrant::COUNT];
    for quadrant in minimal {
        let axis: &mut Vec<Entry> = &mut axes[id(quadrant.counts())];
        let turns = quadrant.turns();
        for (turns, turned) in (0..4).zip(turns) {
            places[usize::from(turned.0)] = Place { entry: axis.len() as u16, turns };
        }
        let log_repeats = turns.iter().filter(|&&turned| turned == quadrant).count().ilog2() as u8;
        axis.push(Entry { quadrant, twin: Place::default(), log_repeats });
    }
    for entry in axes.iter_mut().flatten() {
        entry.twin = places[usize::from(entry.quadrant.mirrored().0)];
    }
    Tables { axes, places }
});

/// The axis of the quadrants with these counts of black and white stones.
pub(crate) fn entries(counts: [u8; 2]) -> &'static [Entry] {
    &TABLES.axes[id(counts)]
}

pub(crate) fn place(quadrant: Quadrant) -> Place {
    TABLES.places[usize::from(quadrant.0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_twin_is_the_entry_itself_or_the_other_of_its_pair() {
        for axis in &TABLES.axes {
            for (index, entry) in axis.iter().enumerate() {
                assert_eq!(usize::from(entry.twin.entry) / 2, index / 2);
            }
        }
    }

    #[test]
    fn every_quadrant_is_a_turn_of_the_entry_at_its_place() {
        for quadrant in (0..quadrant::COUNT as u16).map(Quadrant) {
            let Place { entry, turns } = place(quadrant);
            let least = entries(quadrant.counts())[usize::from(entry)].quadrant;
            assert_eq!(least.turns()[usize::from(turns)], quadrant);
        }
    }
}
