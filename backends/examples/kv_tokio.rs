//! A key-value service on tokio. Every rank serves the keys that fall to it, and is a client of all.
//!
//! `FABRIC_RANKS=3 cargo run --features futures --example kv_tokio`

use std::collections::HashMap;

use fabric_backends::{Client, Error, Event, Options, Request, run};
use tokio::task::JoinSet;

const KEYS: u64 = 500;

/// A request's tag is its key. One with a payload sets the key, and each is answered with the value.
async fn serve(client: Client) -> Result<(), Error> {
    let mut values = HashMap::<u64, Vec<u8>>::new();
    let mut incoming = client.incoming();
    while let Some(Event::Request { tag: key, payload, responder, .. }) = incoming.receive().await?
    {
        let value = values.entry(key).or_default();
        if !payload.is_empty() {
            *value = payload.to_vec();
        }
        client.respond(responder, &value[..])?;
    }
    Ok(())
}

async fn set_and_get(client: Client, key: u64) -> Result<(), Error> {
    let owner = (key % u64::from(client.info().ranks)) as u32;
    let value = format!("the value of key {key}");
    client.call(owner, Request::new(value.as_str()).tag(key)).await?;
    let found = client.call(owner, Request::new(()).tag(key)).await?;
    assert_eq!(*found, *value.as_bytes());
    Ok(())
}

async fn rank(client: Client) -> Result<(), Error> {
    let server = tokio::spawn(serve(client.clone()));
    let me = u64::from(client.info().address.rank);
    let keys = me * KEYS..(me + 1) * KEYS;
    let tasks: JoinSet<_> = keys.map(|key| set_and_get(client.clone(), key)).collect();
    tasks.join_all().await.into_iter().collect::<Result<(), _>>()?;
    client.finish().await?; // The server goes on until every rank is done.
    println!("rank {me}: {KEYS} tasks got their values back");
    server.await.expect("the server does not panic")
}

fn main() -> Result<(), Error> {
    run(&Options::default(), |port| {
        let runtime = tokio::runtime::Runtime::new().expect("tokio starts");
        runtime.block_on(port.drive(rank))
    })?;
    Ok(())
}
