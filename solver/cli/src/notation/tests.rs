//! Positions as people type and save them.

use itertools::Itertools;

use super::*;

const DIAGRAM: &str = "XO.XO.\n.XO..O\nOX..X.\n..XO.O\nX..OX.\nO...X.";

/// The last board of each game.
fn read_boards(text: &str) -> Result<Vec<Board>, String> {
    Ok(read_all(text)?.iter().map(|game| game[game.len() - 1]).collect())
}

fn read(text: &str) -> Result<Board, String> {
    read_boards(text)?.into_iter().exactly_one().map_err(|_| "it is a list".into())
}

#[test]
fn a_diagram_is_read_as_people_type_and_save_it() {
    let board = read(DIAGRAM).unwrap();
    assert_eq!((board.stone(0, 5), board.stone(0, 0), board.stones()), (Some(0), Some(1), 18));
    for typed in [
        DIAGRAM.replace('\n', " "),
        DIAGRAM.replace('\n', "/").to_lowercase(),
        DIAGRAM.replace("...", "…"),
        format!("\u{feff}\r\n{}\r\n\r\n", DIAGRAM.replace('\n', "\r\n").replace('.', "_")),
        DIAGRAM.chars().join("\u{a0}"),
        draw(board),
        draw(board).replace(' ', "\u{a0}").replace('\n', "\r"),
        DIAGRAM.lines().map(|row| row.chars().join(";")).join("\n"),
        format!("{}{board}: black is to place, and wins with perfect play", draw(board)),
    ] {
        assert_eq!(read(&typed), Ok(board), "{typed}");
    }
    let middle = read(&format!("{DIAGRAM} m")).unwrap();
    assert!(middle.is_middle());
    assert_eq!(read(&format!("{}{middle}: white is to turn", draw(middle))), Ok(middle));
}

#[test]
fn moves_are_read_as_they_are_printed_and_as_they_are_shortened() {
    for typed in [
        "place on a1, turn lower left anticlockwise",
        "1. black: Place on A1; turn lower-left counter-clockwise.\r\n",
        "a1 lower left ccw",
        "1.a1, rotate the bottom left quadrant counter clockwise",
        "1m turn lower left anticlockwise",
    ] {
        assert_eq!(read(typed).map(|board| board.to_string()), Ok("729".into()), "{typed}");
    }
}

fn assert_refused(cases: &[(&str, &str)]) {
    let is_wrong =
        |(typed, cause): &&(&str, &str)| !read(typed).is_err_and(|error| error.contains(cause));
    let wrong: Vec<_> = cases.iter().filter(is_wrong).map(|case| (case, read(case.0))).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn assert_read_as(clean: &str, typed: &[&str]) {
    let board = read(clean).unwrap();
    let wrong: Vec<_> = typed.iter().filter(|typed| read(typed) != Ok(board)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_list_gives_each_of_its_boards() {
    let board = read(DIAGRAM).unwrap();
    let [first, second] = ["81m", "729"].map(|number| read(number).unwrap());
    let one_line = DIAGRAM.replace('\n', " ");
    let answer = format!("{}{first}: black is to turn\n{}\n", draw(first), link(&[first]));
    for (typed, boards) in [
        ("\u{feff}81m\r\n# the other\r\n\r\n729\r\n".into(), [first, second]),
        ("81m, 729".into(), [first, second]),
        ("\"81m\",\"729\"".into(), [first, second]),
        ("#0,81m\nhttps://perfect-pentago.net/#729".into(), [first, second]),
        ("{\"board\":\"81m\"}\n{\"board\":\"729\"}".into(), [first, second]),
        (format!("{one_line}\n729"), [board, second]),
        (format!("{DIAGRAM}\nblack to move\n\n{DIAGRAM}"), [board, board]),
        (draw(board).repeat(2), [board, board]),
        (format!("{answer}\n{}", draw(second)), [first, second]),
    ] {
        assert_eq!(read_boards(&typed), Ok(boards.into()), "{typed}");
    }
    assert_refused(&[("81\n2\n729", "in board 2 of its 3"), ("81\n1,378,158", "write 1378158")]);
}

#[test]
fn a_link_is_read_as_its_game_and_printed_so() {
    let game = read_all("b2 lower left cw").unwrap();
    assert_eq!(link(&game[0]), "https://perfect-pentago.net/#0,81m,81");
    for typed in
        [&link(&game[0]), "<http://www.perfect-pentago.net#0%2C81m%2C81>", "#0,81m,81", "0,81m,81"]
    {
        assert_eq!(read_all(typed).as_ref(), Ok(&game), "{typed}");
    }
    assert_read_as("81", &["#81"]);
    assert_read_as("0", &["perfect-pentago.net"]);
    assert_refused(&[
        ("#0,81m,729", "no move leads from board 81m to board 729"),
        ("perfect-pentago.net/#0,8x", "link is damaged"),
    ]);
}

#[test]
fn cells_are_read_in_every_usual_spelling() {
    for clean in [DIAGRAM, "......\n.X....\n......\n......\n....O.\n......"] {
        let spell = |cells: [&str; 3], separator: &str| {
            let row = |row: &str| {
                row.chars().map(|cell| cells["XO.".find(cell).unwrap()]).join(separator)
            };
            clean.lines().map(row).join("\n")
        };
        let labelled = |text: String| {
            text.lines().zip((1..=6).rev()).map(|(row, y)| format!("{y},{row}")).join("\r\n")
        };
        for cells in
            [["B", "W", "."], ["1", "2", "0"], ["●", "○", "·"], ["X", "O", "-"], ["b", "w", "-"]]
        {
            let plain = spell(cells, "");
            let halves = plain
                .lines()
                .collect_vec()
                .chunks(3)
                .map(|rows| rows.join("\n"))
                .join("\n---+---\n");
            assert_read_as(
                clean,
                &[
                    &plain,
                    &plain.replace('\n', " "),
                    &spell(cells, " "),
                    &halves,
                    &labelled(spell(cells, ",")),
                ],
            );
        }
        let fields = |separator| spell(["X", "O", ""], separator);
        let ended = fields(";").lines().map(|row| format!("{row};\n")).join("");
        if clean.lines().any(|row| !row.starts_with('.')) {
            assert_read_as(clean, &[&ended]);
        } else {
            assert_refused(&[(&ended, "seven fields")]);
        }
        assert_read_as(clean, &[&spell(["\"B\"", "\"W\"", "\"\""], ",")]);
        assert_read_as(
            clean,
            &[&fields(","), &fields("\t"), &format!(",a,b,c,d,e,f\n{}", labelled(fields(",")))],
        );
    }
}

#[test]
fn comments_are_passed_over_and_a_remark_on_the_mover_is_checked() {
    assert_read_as(
        DIAGRAM,
        &[
            &format!("# Puzzle 3\n{DIAGRAM} # hard\nBlack to move."),
            &format!("X to play:\n{DIAGRAM}"),
        ],
    );
    assert_read_as(&format!("{DIAGRAM} m"), &[&format!("{DIAGRAM}\n(white to turn)")]);
    assert_refused(&[(&format!("{DIAGRAM}\nwhite to move"), "after 18 stones black is to place")]);
}

#[test]
fn games_and_boards_that_run_together_are_refused() {
    let drawing = draw(read(DIAGRAM).unwrap());
    assert_refused(&[
        ("c3 lower left cw\nc3\nd4", "a quadrant must be turned"),
        ("81 c3 lower left cw 729", "several boards"),
        ("81 c3 lower left cw\n729 d4 lower left cw", "several boards"),
        ("1. c3 lower left cw\n1. d4 lower left cw", "move number 1"),
        (&format!("{DIAGRAM}\n{DIAGRAM}"), "several boards"),
        (&format!("{drawing}a5 lower left cw"), "`a5 lower left cw` follows"),
    ]);
}

#[test]
fn an_answer_is_read_in_part_and_refused_if_its_parts_disagree() {
    let drawing = draw(read("729").unwrap());
    assert_read_as(
        "729m",
        &["729m: black is to turn, and ties with perfect play", &format!("{drawing}m")],
    );
    assert_refused(&[
        (
            &format!("{drawing}81: white is to place"),
            "draws board 729, and the line below names board 81",
        ),
        (r#"{"moves": [{"board": "3m", "value": 1}], "value": 1}"#, "no string `board`"),
        (r#"{"board": "3m""#, "JSON is damaged"),
    ]);
}

#[test]
fn a_number_in_groups_of_digits_is_refused_with_its_plain_form() {
    for separator in [",", ".", " ", "\u{202f}", "'", "_"] {
        let typed = "1,378,158,411,798,223,270".replace(',', separator);
        assert_refused(&[(&typed, "write 1378158411798223270")]);
    }
}

#[test]
fn a_number_keeps_its_board_before_a_full_stop_and_no_text_is_the_empty_board_by_default() {
    assert_read_as("729", &["729.", "729)", "729,", "729:", "729;\r\n"]);
    assert_read_as("1", &["1.", "1,"]);
    assert_refused(&[(",", "no board and no move"), ("black", "no board and no move")]);
}

#[test]
fn move_numbers_add_no_stone() {
    assert_read_as(
        "c3 lower left cw d4 upper right ccw a6",
        &[
            "1 c3 lower left cw d4 upper right ccw a6",
            "1: c3 lower left cw 2: d4 upper right ccw 3: a6",
            "1,c3,lower left,cw\n2,d4,upper right,ccw\n3,a6,,",
            "01\tblack\tc3 lower left cw\n02\twhite\td4 upper right ccw\n03\tblack\ta6",
            "0) c3 lower left cw 1) d4 upper right ccw 2) a6",
            "1. c3 lower left cw d4 upper right ccw 2. a6",
            "1. c3 lower left cw d4 upper right ccw 3. a6",
            "1 c3 2 lower left cw 3 d4 4 upper right ccw 5 a6",
            "1 c3 1 lower left cw 2 d4 2 upper right ccw 3 a6",
            "729 1. d4 upper right ccw 2. a6",
            "729: 2. white: d4 upper right ccw 3. black: a6",
        ],
    );
    assert_read_as("a1 upper right cw c3", &["1 2. c3", "1m 1. upper right cw 2. c3"]);
}

#[test]
fn a_game_whose_numbers_or_players_do_not_fit_its_moves_is_refused() {
    assert_refused(&[
        ("19. black: place on a5, turn lower right clockwise", "starts with move 19"),
        ("3: c3 lower left cw", "starts with move 3"),
        ("3 c3 lower left cw 4 d4", "move number 4"),
        ("1. c3 lower left cw 3. d4", "move number 3"),
        ("1. c3 lower left cw 2.", "no move follows"),
        ("white: c3 lower left cw", "black is to move"),
        ("729 black", "white is to move"),
    ]);
}

#[test]
fn the_labels_of_rows_and_columns_are_obeyed() {
    let rows: Vec<_> = DIAGRAM.lines().collect();
    let upwards = |line: fn(usize, &str) -> String| {
        (1..).zip(rows.iter().rev()).map(|(label, row)| line(label, row)).join("\n")
    };
    let mirrored = rows.iter().map(|row| row.chars().rev().join(" ")).join("\n");
    assert_read_as(
        DIAGRAM,
        &[
            &upwards(|label, row| format!("{label} {row}")),
            &upwards(|label, row| format!("{row} | {label}")),
            &upwards(|label, row| format!("{label},{},{label}", row.chars().join(","))),
            &upwards(|label, row| format!("{label}{row}")).replace('\n', "/"),
            &format!("f e d c b a\n{mirrored}"),
            &format!("{mirrored}\nF E D | C B A"),
        ],
    );
    assert_refused(&[
        (&upwards(|label, row| format!("{} {row}", label.min(5))), "labels of the rows"),
        (&upwards(|label, row| format!("{label} {row} {}", 7 - label)), "two labels"),
        (&format!("1 {DIAGRAM}"), "labels of the rows"),
        (&format!("abcdef\n{DIAGRAM}\nfedcba"), "labels of the columns"),
        (&format!("{DIAGRAM}\na b c d e f  X is white, O is black"), "x is white"),
    ]);
}

#[test]
fn a_diagram_on_one_line_must_break_where_its_rows_end() {
    assert_read_as(DIAGRAM, &[&DIAGRAM.replace('\n', ""), &DIAGRAM.replace('\n', ", ")]);
    assert_refused(&[
        ("XO.XO .XO..O. OX..X. ..XO.O X..OX. O...X.", "`.xo..o.` runs past the end of a row"),
        ("XO..XOOX. XO...O.X. ..XX..O.. O.OOX..X.", "runs past the end of a row"),
    ]);
}

#[test]
fn what_is_wrong_with_a_position_is_named() {
    for (typed, cause) in [
        (&DIAGRAM[..DIAGRAM.len() - 1], "row 6 from the top has 5 cells"),
        (&DIAGRAM[7..], "has 30 cells"),
        (&DIAGRAM.replacen('O', "0", 1), "`0` is no cell"),
        (&DIAGRAM.replacen('O', "X", 1), "10 black and 8 white stones cannot occur"),
        ("a1 b1", "after stone 1, `place on b1` cannot be played: a quadrant must be turned"),
        ("b2 lower left cw b2", "that cell is taken"),
        ("lower left cw", "a stone must be placed first"),
        ("a1 lower middle cw", "`lower middle cw` is no turn"),
        ("a7", "`a7` is no part"),
        (" ", "empty"),
    ] {
        let error = read(typed).unwrap_err();
        assert!(error.contains(cause), "{typed}: {error}");
    }
}
