//! Drawings and progress, as other programs and a terminal get them.

use std::process::Command;

use super::{Rig, fat_tree};
use crate::{
    common::{EAGERLINK, Ended, Folder},
    fixture,
};

#[test]
#[ignore = "needs Graphviz and rsvg-convert: run scripts/test"]
fn a_name_full_of_markup_stays_text_in_drawings() {
    let name = r#"<b>&amp;"];\N"#;
    let files = Folder::with_subnet(&fixture("ibnetdiscover.txt").replace("leaf001", name), "");
    files.fabric("discover --dot graph --svg picture").text(0);
    let run = |program, arguments: &[&str]| {
        Ended::of(Command::new(program).args(arguments).current_dir(&files)).text(0)
    };
    let graph: serde_json::Value = serde_json::from_str(&run("dot", &["-Tjson", "graph"])).unwrap();
    let objects = graph["objects"].as_array().unwrap().iter();
    let drawn = objects.filter_map(|object| object["_ldraw_"].as_array()?.last()?["text"].as_str());
    assert_eq!(drawn.filter(|&text| text == name).count(), 1);
    assert_eq!(graph["edges"].as_array().unwrap().len(), 12);

    run("rsvg-convert", &["picture", "-o", "picture.png"]);
    assert!(files.read("picture").contains(r#">&lt;b&gt;&amp;amp;"];\N</text>"#));
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_live_drawing_marks_the_link_that_counts_errors() {
    let rig = Rig::routed(&fat_tree(""), "ftree");
    rig.set_counter("leaf001", 5, "SymbolErrorCounter", 10);
    let picture = rig.fabric("discover --svg").text(0);
    let marked: Vec<_> = picture.lines().filter(|line| line.contains("class=\"bad\"")).collect();
    assert_eq!(marked.len(), 1);
    assert!(marked[0].contains("leaf001 port 5, cabled to spine000 port 2: SymbolErrorCounter=10"));
}

#[test]
#[ignore = "needs ibsim, OpenSM and util-linux's script: run scripts/test"]
fn progress_shows_on_a_terminal_and_nowhere_else() {
    let rig = Rig::routed(&fat_tree(""), "ftree");
    let line = format!("'{}' run '{EAGERLINK}' fabric errors", rig.ibsim().get_program().display());
    let mut terminal = Command::new("script");
    terminal.args(["-qec", &line, "/dev/null"]).current_dir(&rig.0).env("TERM", "xterm");
    let screen = Ended::of(&mut terminal).text(0);
    let piped = rig.fabric("errors").stderr;
    for stage in ["discovering the subnet [", "reading error counters ["] {
        assert!(screen.contains(stage) && !piped.contains(stage), "{screen}");
    }
}
