//! The program `fabric-bench`.

fn main() -> std::process::ExitCode {
    fabric_bench::main()
}
