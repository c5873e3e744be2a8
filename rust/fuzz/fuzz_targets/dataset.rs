//! A whole dataset, changed anywhere and given right checksums, then opened, read and verified.
#![no_main]

#[path = "../../core/tests/support/forgery.rs"]
mod forgery;
#[path = "../../core/tests/support/mod.rs"]
mod support;

use std::sync::LazyLock;

static SUBJECT: LazyLock<(tempfile::TempDir, forgery::Original)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let original = forgery::Original::write(folder.path());
    (folder, original)
});

libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    SUBJECT.1.forge_and_read(SUBJECT.0.path(), edits);
});
