//! Turns the Rust in the README and the manual into code.
//!
//! A `rust` block is a whole program, and becomes a module. A `rust,continued` block adds to the one before. A `console`
//! block that runs `cargo run` after a program says what that prints. The programs of the current release's manual are
//! added too, since they must keep working.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

struct Program {
    page: PathBuf,
    source: String,
    transcript: Option<String>,
}

fn pages_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut pages: Vec<_> = paths.filter(|path| path.extension() == Some("md".as_ref())).collect();
    pages.sort();
    pages
}

/// What git prints at the root of the repository, unless it fails.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(["-C", "../.."]).args(arguments).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

fn released_programs() -> Option<Vec<Program>> {
    let release = include_str!("release").trim();
    let files = git(&["ls-tree", "-r", "--name-only", release, "README.md", "docs"])?;
    let mut programs = Vec::new();
    for file in files.lines().filter(|file| file.ends_with(".md")) {
        let page = format!("{release}:{file}");
        add_programs(page.as_ref(), &git(&["show", &page])?, &mut programs);
    }
    Some(programs)
}

fn add_programs(page: &Path, text: &str, programs: &mut Vec<Program>) {
    let mut events = Parser::new(text);
    while let Some(event) = events.next() {
        let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) = event else { continue };
        let mut code = String::new();
        while let Some(Event::Text(piece)) = events.next() {
            code += &piece;
        }
        match &*language {
            "rust" => programs.push(Program { page: page.into(), source: code, transcript: None }),
            "rust,continued" => programs.last_mut().unwrap().source += &code,
            "console" if code.contains(" cargo run\n") => {
                programs.last_mut().unwrap().transcript = Some(code);
            }
            other => assert!(!other.starts_with("rust"), "{page:?}: `{other}` would not be run"),
        }
    }
}

fn main() {
    let mut programs = Vec::new();
    for folder in ["../..", "..", "../patterns"] {
        for page in pages_in(folder.as_ref()) {
            println!("cargo::rerun-if-changed={}", page.display());
            add_programs(&page, &std::fs::read_to_string(&page).unwrap(), &mut programs);
        }
    }
    println!("cargo::rerun-if-changed=..");
    let mut released = released_programs().unwrap_or_else(|| {
        println!("cargo::warning=skipped the release's programs: this copy lacks the history");
        Vec::new()
    });
    released.retain(|old| {
        !programs.iter().any(|new| new.source == old.source && new.transcript == old.transcript)
    });
    programs.extend(released);

    let mut modules = String::new();
    let mut mains = String::new();
    let mut transcripts = String::new();
    for (index, Program { page, source, transcript }) in programs.into_iter().enumerate() {
        let transcript = transcript.unwrap_or_else(|| panic!("{page:?} does not show an output"));
        let source = source.replace("\nfn main(", "\npub(crate) fn main(");
        writeln!(modules, "mod program_{index} {{\n{source}}}").unwrap();
        writeln!(mains, "program_{index}::main,").unwrap();
        writeln!(transcripts, "({page:?}, {transcript:?}),").unwrap();
    }
    writeln!(modules, "const MAINS: &[Main] = &[{mains}];").unwrap();
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
    std::fs::write(out.join("programs.rs"), modules).unwrap();
    std::fs::write(out.join("transcripts.rs"), format!("[{transcripts}]")).unwrap();
}
