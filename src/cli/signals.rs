//! Requests to stop.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

/// `timeout` and some supervisors signal the process and then its group, which is one request.
const ECHO: Duration = Duration::from_millis(200);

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

/// Resolves at the next such request, for use just after the first.
pub async fn stop_requested_again() -> io::Result<()> {
    tokio::time::sleep(ECHO).await;
    stop_requested()?.await;
    Ok(())
}
