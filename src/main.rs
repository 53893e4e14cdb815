/// The system's allocator is slow when one thread frees what another made, and gives little back.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    dsh_relay::run()
}
