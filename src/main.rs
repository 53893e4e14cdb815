fn main() -> std::process::ExitCode {
    dsh_relay::run()
}
