//! `pentago report`.

mod chart;
mod findings;
mod page;
mod perfetto;
mod timeline;

use std::path::Path;

use fabric_cli::output;
use pentago_files::{Draft, Folder};

use crate::exit::{Exit, Outcome};

pub(crate) fn run(path: &Path) -> Outcome {
    let timeline = timeline::Timeline::read(&Folder::join(path))?;
    let findings = findings::Findings::new(&timeline);
    let page = path.join("report.html");
    let trace = path.join("trace.json");
    let html = page::render(path, &timeline, &findings);
    Draft::write_whole(page.clone(), |file| file.write_all(html.as_bytes()))
        .map_err(Exit::failure)?;
    Draft::write_whole(trace.clone(), |file| perfetto::write(&timeline, file))
        .map_err(Exit::failure)?;
    let words = findings.words(&timeline).join("\n");
    output::result(&format!(
        "{words}\n\nOpen {} in a browser, and {} in Perfetto.\n",
        page.display(),
        trace.display()
    ));
    Ok(())
}
