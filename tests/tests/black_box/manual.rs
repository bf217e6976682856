//! What the manual says of the tests.

use std::{fs::read_to_string, path::Path};

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let page = read_to_string(root.join("docs/guarantees.md")).unwrap();
    let named: Vec<_> = page.split('`').skip(1).step_by(2).filter_map(|code| code.split_once("::")).collect();
    assert!(named.len() > 26);
    for (file, test) in named {
        let has = |folder| {
            read_to_string(root.join(format!("{folder}/{file}.rs")))
                .is_ok_and(|code| code.contains(&format!("fn {test}(")))
        };
        assert!(has("sim/src/scenarios") || has("tests/tests/black_box"), "{file}::{test}");
    }
}
