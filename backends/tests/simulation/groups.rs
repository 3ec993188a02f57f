//! Splitting a job, laying it out on a grid, and exchanging the edges of a matrix.

use fabric_backends::{
    Collectives, Config, Error, Grid, Group, Located, Max, Min, Ordered, Periodic, Stride, Sum,
    Transport,
};

use crate::passes;

fn members_of(group: &Group) -> Vec<usize> {
    (0..group.members()).filter_map(|position| group.member_at(position)).collect()
}

#[test]
fn a_split_orders_each_colour_by_its_keys_and_then_as_it_was() {
    passes(7, &Config::default(), |port, rank| {
        let me = rank as usize;
        let group = port.split(me % 2, [5, 9, 1, 0, 5, 4, 0][me])?;
        let expected = [&[6, 2, 0, 4][..], &[3, 5, 1]][me % 2];
        assert_eq!(members_of(&group), expected);
        assert_eq!(expected[group.index()], me);
        assert_eq!(group.over(port).all_gather(&[me])?, expected);

        let pair = group.over(port).split(group.index() / 2, 0)?;
        let expected = expected.chunks(2).find(|pair| pair.contains(&me)).unwrap();
        assert_eq!(pair.over(port).all_gather(&[me])?, expected);
        Ok(())
    });
}

#[test]
fn the_ports_of_a_rank_that_has_a_node_to_itself_are_the_group_of_that_node() {
    let mut config = Config::default();
    config.ports = 2;
    passes(3, &config, |port, rank| {
        let first = 2 * rank as usize;
        assert_eq!(members_of(&port.split_by_node()?), [first, first + 1]);
        Ok(())
    });
}

#[test]
fn an_extreme_comes_with_its_place_which_among_equals_is_the_lowest() {
    passes(6, &Config::default(), |port, rank| {
        let me = rank as usize;
        // Places fall as ranks rise, so the lowest place is not that of the first member.
        let own = Located::new([f64::NAN, 7.0, -2.0, 7.0, -2.0, 0.0][me], 10 - me);
        assert_eq!(port.all_reduce(own, Max)?, Located::new(7.0, 7));
        assert_eq!(port.start_all_reduce(own, Min)?.wait(port)?, Located::new(-2.0, 6));

        let mut items = [Located::new(rank as u8, me), Located::new(3, me)];
        port.all_reduce_each(&mut items, Max)?;
        assert_eq!(items.map(|item| (item.value(), item.place())), [(5, 5), (3, 0)]);
        Ok(())
    });
}

#[test]
fn a_grid_has_rows_of_consecutive_members_and_columns_across_them() {
    passes(6, &Config::default(), |port, rank| {
        let me = rank as usize;
        let grid = Grid::new(port, [0, 0], Periodic::No)?;
        let [y, x] = grid.coordinates();
        assert_eq!(grid.shape(), [3, 2]);
        assert_eq!([y, x], [me / 2, me % 2]);
        assert_eq!([grid.column().index(), grid.row().index()], [y, x]);
        assert_eq!([grid.member_at([y, x]), grid.member_at([0, 2])], [Some(me), None]);
        assert_eq!(grid.row().over(port).all_gather(&[me])?, [2 * y, 2 * y + 1]);
        assert_eq!(grid.column().over(port).all_gather(&[me])?, [x, x + 2, x + 4]);
        assert!(matches!(Grid::new(port, [4, 0], Periodic::No), Err(Error::Usage(_))));
        Ok(())
    });
}

#[test]
fn a_neighbour_lies_past_an_edge_only_along_a_periodic_axis() {
    passes(12, &Config::default(), |port, rank| {
        let steps = [[-1, 0], [1, 0], [0, -1], [0, 1], [-1, -5]];
        let around = |periodic| {
            Grid::new(port, [3, 4], periodic).map(|grid| steps.map(|steps| grid.neighbour(steps)))
        };
        if rank == 0 {
            assert_eq!(around(Periodic::No)?, [None, Some(4), None, Some(1), None]);
            assert_eq!(around(Periodic::Yes)?, [8, 4, 3, 1, 11].map(Some));
        }
        if rank == 11 {
            assert_eq!(around(Periodic::No)?, [Some(7), None, Some(10), None, None]);
            let cylinder = around(Periodic::Along([false, true]))?;
            assert_eq!(cylinder, [Some(7), None, Some(10), Some(8), Some(6)]);
        }
        Ok(())
    });
}

#[test]
fn a_grid_of_three_axes_has_a_line_along_each() {
    passes(12, &Config::default(), |port, _| {
        let grid = Grid::new(port, [0, 2, 0], Periodic::No)?;
        assert_eq!(grid.shape(), [3, 2, 2]);
        let mut sum = port.info().index();
        for axis in 0..3 {
            assert_eq!(grid.line(axis).index(), grid.coordinates()[axis]);
            sum = grid.line(axis).over(port).all_reduce(sum, Sum)?;
        }
        assert_eq!(sum, 66);
        Ok(())
    });
}

#[test]
fn a_strided_message_moves_columns_of_a_matrix_and_leaves_the_rest() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 0 {
            let matrix: Vec<u16> = (1..=12).collect();
            port.send_strided(1, 0, &matrix[3..], 4)?;
            port.send_strided(1, 0, &matrix[1..], Stride { step: 4, width: 2 })?;
            return port.send_strided(1, 0, &matrix, 4);
        }
        let mut matrix = [[0u16; 5]; 3];
        assert_eq!(port.receive_strided(0, 0, matrix.as_flattened_mut(), 5)?, 3);
        let last_two = &mut matrix.as_flattened_mut()[3..];
        assert_eq!(port.receive_strided(0, 0, last_two, Stride { step: 5, width: 2 })?, 6);
        assert_eq!(matrix, [[4, 0, 0, 2, 3], [8, 0, 0, 6, 7], [12, 0, 0, 10, 11]]);

        let mut column = [0u16; 3];
        for stride in [Stride::from(0), Stride { step: 1, width: 2 }, Stride::from(2)] {
            let refused = port.receive_strided(0, 0, &mut column, stride);
            assert!(matches!(refused, Err(Error::Usage(_))), "{stride:?}");
        }
        port.receive(0, 0, &mut column)?;
        assert_eq!(column, [1, 5, 9]);
        Ok(())
    });
}
