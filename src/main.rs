fn main() -> std::process::ExitCode {
    rowferry::main()
}
