//! The source keeps to its layers, and gives each name one meaning.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each file at or under `path`, and its code without comments.
fn sources(path: PathBuf) -> Vec<(PathBuf, String)> {
    if let Ok(entries) = path.read_dir() {
        return entries.flat_map(|entry| sources(entry.unwrap().path())).collect();
    }
    let path = path.with_extension("rs");
    let text = std::fs::read_to_string(&path).unwrap();
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect::<Vec<_>>()
        .join("\n");
    vec![(path, code)]
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

/// The modules and the re-exported names that `code` takes from the crate's root.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(list) => words(list.split('}').next().unwrap()).collect::<Vec<_>>(),
        None => words(path).take(1).collect(),
    })
}

#[test]
fn no_import_points_upwards() {
    let library = include_str!("../src/lib.rs");
    let layers: Vec<_> =
        library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let mut heights: HashMap<_, _> = layers.iter().copied().zip(0..).collect();
    for export in library.split("\npub use ").skip(1) {
        let names: Vec<_> = words(export.split(';').next().unwrap()).collect();
        if let Some(&height) = heights.get(names[0]) {
            heights.extend(names[1..].iter().map(|&name| (name, height)));
        }
    }
    assert!(heights["Mailbox"] > heights["Pending"] && heights["Pending"] > heights["Pool"]);
    for (layer, height) in layers.iter().zip(0..) {
        for (file, code) in sources(root().join("src").join(layer)) {
            let upwards: BTreeSet<_> =
                imports(&code).filter(|name| heights.get(name) > Some(&height)).collect();
            assert!(upwards.is_empty(), "{} imports {upwards:?}", file.display());
        }
    }
}

#[test]
fn no_type_name_is_defined_twice() {
    let mut homes = HashMap::<_, Vec<_>>::new();
    for (file, code) in ["src", "contract/src", "../backends/src"]
        .into_iter()
        .flat_map(|part| sources(root().join(part)))
    {
        for line in code.lines().filter(|line| !line.starts_with(' ')) {
            let mut rest =
                words(line).skip_while(|word| !["struct", "enum", "trait", "type"].contains(word));
            let Some(name) = rest.nth(1) else { continue };
            homes.entry(name.to_owned()).or_default().push(file.clone());
        }
    }
    assert!(homes.contains_key("Protocol"));
    homes.retain(|_, files| files.len() > 1);
    assert!(homes.is_empty(), "{homes:#?}");
}
