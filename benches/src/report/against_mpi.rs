//! `everyday` as one picture: a grid of calls and sizes, coloured by how much faster we are than MPI.

use itertools::Itertools;
use maud::{Markup, html};

use crate::ranking::Topic;
use crate::record::Record;

/// Blue and orange, which colour-blind readers can tell apart.
const FASTER: &str = "86,180,233";
const SLOWER: &str = "230,159,0";
/// A factor of this, either way, has the full colour.
const FULL_FACTOR: f64 = 3.0;

fn cell(speed: f64) -> Markup {
    let colour = if speed < 1.0 { SLOWER } else { FASTER };
    let depth = speed.log(FULL_FACTOR).abs().min(1.0);
    html! { td style=(format!("background:rgba({colour},{depth:.2})")) { (format!("{speed:.2}")) } }
}

fn decimal_size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog10() / 3).min(2);
    format!("{} {}", bytes / 1000usize.pow(power), ["B", "KB", "MB"][power as usize])
}

pub(super) fn section(figures: &[&Record]) -> Option<Markup> {
    let ratios = Topic::new("everyday", "ratio", 0, "").all(figures);
    let worst = ratios.iter().max_by(|a, b| a.value.total_cmp(&b.value))?;
    let mean =
        (-ratios.iter().map(|ratio| ratio.value.ln()).sum::<f64>() / ratios.len() as f64).exp();
    // The barrier has no size, and stands in the first column.
    let sizes = ratios
        .iter()
        .map(|ratio| ratio.bytes)
        .filter(|&bytes| bytes > 0)
        .sorted()
        .dedup()
        .collect_vec();
    let calls = crate::everyday::usual_calls().into_iter().map(|call| call.to_string());
    let rows = calls.map(|call| {
        ratios
            .iter()
            .filter(|ratio| ratio.case == call)
            .sorted_by_key(|ratio| ratio.bytes)
            .collect_vec()
    });
    Some(html! {
        h2 { "How many times as fast as MPI are everyday calls?" }
        div.wide { table.heat {
            tr { th {} @for &bytes in &sizes { th { (decimal_size(bytes)) } } }
            @for row in rows.filter(|row| !row.is_empty()) {
                tr { th { (row[0].case) } @for ratio in row { (cell(ratio.value.recip())) } }
            }
        } }
        p {
            (format!("On {}, the geometric mean is {mean:.2}, and the least is {:.2}, for {}. ", worst.backend, worst.value.recip(), worst.case))
            "Each is the time of a plain program on the faster MPI over ours, on two ranks of this machine, so higher is better."
        }
    })
}
