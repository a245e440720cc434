fn main() -> std::process::ExitCode {
    saltern_master::signals::block();
    saltern::main()
}
