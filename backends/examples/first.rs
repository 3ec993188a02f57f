//! Each rank asks the next one a question.

use fabric_backends::{AnyPort, Blocking, Error, Event, Options, Request, Transport, run};

fn serve(port: &mut AnyPort, event: Event) -> Result<(), Error> {
    let Event::Request { payload, responder, .. } = event else { return Ok(()) };
    let answer = format!("{} from {}", payload.escape_ascii(), port.info().address);
    port.respond(responder, answer.as_str().into())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), |port| {
        let me = port.info().address.rank;
        let ranks = port.info().ranks;
        let answer = port.call_with((me + 1) % ranks, Request::new("hello"), serve)??;
        println!("rank {me} got: {}", answer.escape_ascii());
        port.finish_with(serve) // Serves until every rank has its answer.
    })?;
    Ok(())
}
