//! The readers, on the fuzzer's starting files and on what it has found.

mod any_bytes;

#[test]
fn a_good_file_has_one_reader_and_a_bad_one_has_none() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/readers/inputs");
    let files: Vec<_> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 6);
    for file in files {
        let is_good = file.file_name().unwrap().to_string_lossy().starts_with("good-");
        assert_eq!(
            any_bytes::read(&std::fs::read(&file).unwrap()),
            usize::from(is_good),
            "{}",
            file.display()
        );
    }
}
