//! Reading what MPI jobs print.

/// NetPIPE's integrity check, up to messages of `largest` bytes.
pub fn netpipe(largest: usize) -> Vec<String> {
    format!("NPopenmpi -i -n 3 -u {}", largest + 1).split(' ').map(String::from).collect()
}

#[track_caller]
pub fn assert_netpipe_passed(output: &str, largest: usize) {
    let sizes: Vec<_> = output.lines().filter(|line| line.contains(" times --> ")).collect();
    let last = sizes.last().unwrap_or_else(|| panic!("NetPIPE sent nothing:\n{output}"));
    assert!(last.contains(&format!(" {} bytes", largest + 1)), "{output}");
    assert_eq!(output.matches("Integrity check passed").count(), sizes.len(), "{output}");
}

/// What a rank says need not begin a line: the launcher mixes in its own text, which can end in a
/// stray byte.
#[track_caller]
pub fn assert_first_rank_says(output: &str, words: &str) {
    let mut said = output.lines().filter_map(|line| line.split_once("eagerlink: rank 0: "));
    assert!(said.any(|(_, text)| text.contains(words)), "{output}");
}

/// How many messages each of `ranks` says that its endpoints sent by `path`. They must have said
/// nothing else.
#[track_caller]
pub fn sent_by(output: &str, ranks: usize, path: &str) -> Vec<u64> {
    assert_eq!(
        output.matches("eagerlink: ").count(),
        output.matches(", sent ").count(),
        "{output}"
    );
    let count = |line: &str| {
        line.split_once(&format!(" {path}="))?.1.split([' ', ',']).next()?.parse::<u64>().ok()
    };
    let of_rank = |rank| {
        let start = format!("eagerlink: rank {rank}: on ");
        output.split(&start).skip(1).filter_map(count).reduce(|a, b| a + b)
    };
    (0..ranks).map(|rank| of_rank(rank).unwrap_or_else(|| panic!("{output}"))).collect()
}
