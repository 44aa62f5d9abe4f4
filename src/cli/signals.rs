//! Requests to stop, and to suspend.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anabranch::Location;
use signal_hook::consts::{SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
use signal_hook::iterator::Signals;
use tokio::signal::unix::{SignalKind, signal};

/// `timeout` and some supervisors signal the process and then its group, which is one request.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(200);

/// Resolves at Ctrl-C or SIGTERM. From this call on, neither ends the process by itself.
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Like [`stop_requested`], for a command that may be blocked in a write. The process ends with status 1 if it is still
/// there `timeout` after the request.
pub fn stop_requested_within(timeout: Duration) -> io::Result<impl Future<Output = ()>> {
    let (requested, (sender, receiver)) = (stop_requested()?, tokio::sync::oneshot::channel());
    tokio::spawn(async move {
        requested.await;
        let _ = sender.send(());
        tokio::time::sleep(timeout).await;
        std::process::exit(1);
    });
    Ok(async move { receiver.await.unwrap_or_default() })
}

/// Resolves at the next such request, for use just after the first.
pub async fn stop_requested_again() -> io::Result<()> {
    tokio::time::sleep(DUPLICATE_SIGNAL_WINDOW).await;
    stop_requested()?.await;
    Ok(())
}

/// Makes Ctrl-Z, and a background job's use of the terminal, suspend the process only between two transactions of the
/// embedded log. In the middle of one, it would keep every other process from writing.
pub fn suspend_between_transactions() -> io::Result<()> {
    const SUSPENDING: [i32; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];
    let latest = Arc::new(AtomicUsize::new(0));
    for signal in SUSPENDING.into_iter().chain([SIGCONT]) {
        signal_hook::flag::register_usize(signal, latest.clone(), signal as usize)?;
    }
    let mut requests = Signals::new(SUSPENDING)?;
    let suspend = move || {
        // The process may have been told to go on while the last transaction ended.
        if latest.load(Ordering::SeqCst) != SIGCONT as usize {
            // It returns when the process is resumed, and fails only for a signal that does not exist.
            let _ = signal_hook::low_level::raise(SIGSTOP);
        }
    };
    let follow = move || requests.forever().for_each(|_| Location::between_embedded_transactions(&suspend));
    std::thread::Builder::new().name("suspend".to_owned()).spawn(follow).map(drop)
}
