//! Programs that break a safety rule, and must not compile.
//!
//! The expected messages are the compiler's. Refresh them with `TRYBUILD=overwrite`.

mod host_rig {
    #[test]
    #[ignore = "checks the crate a second time, and quotes one compiler: run scripts/test"]
    fn programs_that_break_the_safety_rules_do_not_compile() {
        trybuild::TestCases::new().compile_fail("tests/compile_fail/cases/*.rs");
    }
}
