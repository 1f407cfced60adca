//! What a release has stored keeps opening.

use std::fs;
use std::path::Path;

use pvisor_workspace::record::Record;
use pvisor_workspace::{Access, OnConflict, Stages};
use serde_json::{Value, json};

fn fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

#[test]
fn a_record_of_format_1_opens_whole() {
    let path = fixture("record-1.json");
    let stored: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    assert_eq!(json!(Record::load(&path).unwrap()), stored);
}

#[test]
fn a_stage_of_format_1_still_knows_what_each_file_was() {
    let dir = tempfile::tempdir().unwrap();
    let (project, stage) = (dir.path().join("project"), dir.path().join("stages/s"));
    for (dir, texts) in
        [(&project, ["old\n", "the host's\n"]), (&stage.join("upper"), ["new\n"; 2])]
    {
        fs::create_dir_all(dir).unwrap();
        for (name, text) in ["a", "b"].into_iter().zip(texts) {
            fs::write(dir.join(name), text).unwrap();
            fs::set_permissions(
                dir.join(name),
                std::os::unix::fs::PermissionsExt::from_mode(0o644),
            )
            .unwrap();
        }
    }
    let ledger = fs::read_to_string(fixture("stage-1.json")).unwrap();
    fs::write(stage.join("stage.json"), ledger.replace("/srv/project", project.to_str().unwrap()))
        .unwrap();

    let stages = Stages::new(dir.path().into());
    let applied = stages.open("s", Access::Write).unwrap().apply(&[], OnConflict::Skip).unwrap();
    let names = [applied.done, applied.skipped]
        .map(|it| Vec::from_iter(it.listed().map(|it| it.path.to_string())));
    assert_eq!(names, [["a"], ["b"]]);
    assert_eq!(fs::read_to_string(project.join("a")).unwrap(), "new\n");

    fs::write(stage.join("stage.json"), r#"{"format": 2}"#).unwrap();
    let error = stages.open("s", Access::Read).err().unwrap().to_string();
    assert!(error.contains("format 2") && error.contains("release that wrote it"), "{error}");
}
