//! A program of every pattern that goes on whenever ranks are lost, and checks every value.
//!
//! It works in rounds. The survivors agree on whether a round has succeeded, and otherwise shrink and make it again.

use fabric_backends::{
    AnyPort, Blocking, Collective, Collectives, Delivery, Error, Event, Group, Mailbox, Ordered,
    Outbox, Pool, Recovery, Request, Sum, Transport,
};

const SIZES: [usize; 4] = [8, 5000, 100_000, 700_000];

/// What a member sends in one attempt, so that the data of an earlier attempt is noticed.
fn data(member: usize, attempt: u64, len: usize) -> Vec<u8> {
    vec![(member as u64 * 31 + attempt) as u8; len]
}

fn members_of(team: &Group) -> impl Iterator<Item = usize> {
    (0..team.members()).filter_map(|position| team.member_at(position))
}

/// Echoes requests, and drops the rest.
fn serve(port: &mut AnyPort, event: Event) -> Result<(), Error> {
    match event {
        Event::Request { payload, responder, .. } => port.respond(responder, payload),
        _ => Ok(()),
    }
}

/// Every member sends so many items to each, and checks their sum.
pub fn mail(port: &mut AnyPort, team: &Group, items: u64) -> Result<(), Error> {
    let mut sum = 0;
    let mut mailbox = Mailbox::new(port, |_: &mut Outbox<u64>, item| sum += item)?;
    for item in 1..=items {
        members_of(team).try_for_each(|member| mailbox.send(port, member, item))?;
    }
    mailbox.quiesce(port)?;
    drop(mailbox);
    assert_eq!(sum, team.members() as u64 * items * (items + 1) / 2);
    Ok(())
}

fn call_and_deliver(
    port: &mut AnyPort,
    team: &Group,
    attempt: u64,
    pool: &Pool,
) -> Result<(), Error> {
    let me = port.info().index();
    let mut deliveries = 0;
    let mut count = |port: &mut AnyPort, event| {
        if let Event::Delivery { from, tag, payload, .. } = &event {
            assert_eq!(**payload, data(port.info().index_of(*from), *tag, payload.len()));
            deliveries += usize::from(*tag == attempt);
        }
        serve(port, event)
    };
    port.begin()?;
    for (member, len) in members_of(team).flat_map(|member| SIZES.map(|len| (member, len))) {
        let to = port.info().address_of(member);
        let sent = data(me, attempt, len);
        port.deliver_with(to, Delivery::new(&sent[..]).tag(attempt), &mut count)?;
        let room = port.take_with(pool, &mut count)?;
        assert_eq!(
            *port.call_with(to, Request::new(&sent[..]).answer_into(room), &mut count)??,
            sent
        );
    }
    port.finish_with(&mut count)?;
    assert_eq!(deliveries, team.members() * SIZES.len());
    Ok(())
}

fn shift_and_reduce(port: &mut AnyPort, team: &Group, attempt: u64) -> Result<(), Error> {
    let me = port.info().index();
    let at = |step| team.member_at((team.index() + step) % team.members()).unwrap();
    let [next, previous] = [at(1), at(team.members() - 1)];
    let members = team.members() as u64;
    let started = team.over(port).start_all_reduce(attempt, Sum)?;
    for len in SIZES {
        let receive = port.start_receive(previous, 1, Vec::<u8>::new())?;
        port.send(next, 1, &data(me, attempt, len))?;
        assert_eq!(receive.wait(port)?, data(previous, attempt, len));

        let mut room = vec![0u8; len];
        port.send_receive(2, (previous, &data(me, attempt, len)), (next, &mut room))?;
        assert_eq!(room, data(next, attempt, len));

        let mut values = vec![attempt; len / 8];
        team.over(port).all_reduce_each(&mut values, Sum)?;
        assert!(values.iter().all(|&value| value == attempt * members));
    }
    assert_eq!(started.wait(port)?, attempt * members);
    assert_eq!(port.collect_with(Collective::Sum, &[attempt], serve)?[0], attempt * members);
    Ok(())
}

/// Returns `false` if a loss has kept the phase from its end.
fn end_phase(port: &mut AnyPort) -> Result<bool, Error> {
    port.begin()?;
    match port.finish_with(serve) {
        Err(Error::PeerLost { .. }) => Ok(false),
        ended => ended.map(|()| true),
    }
}

/// Makes so many rounds, and returns the members of the last. `before` gets the number of each attempt.
pub fn rounds(
    port: &mut AnyPort,
    rounds: u32,
    before: impl Fn(&mut AnyPort, u64),
) -> Result<Vec<usize>, Error> {
    // With one buffer, the program would hang if a lost rank kept it.
    let pool = Pool::new(1 << 20, 1)?;
    let mut attempts = 1..;
    let mut left = rounds;
    loop {
        let team = port.shrink()?;
        let attempt = attempts.next().unwrap();
        before(port, attempt);
        let result = call_and_deliver(port, &team, attempt, &pool)
            .and_then(|()| shift_and_reduce(port, &team, attempt))
            .and_then(|()| mail(port, &team, 3000));
        match &result {
            Ok(()) => {}
            Err(Error::PeerLost { .. }) => port.revoke()?,
            Err(error) => return Err(error.clone()),
        }
        left -= u32::from(port.start_agree(result.is_ok())?.wait_with(port, serve)?);
        // Otherwise `close` would find what was sent in an attempt that has failed.
        loop {
            let has_ended = end_phase(port)?;
            if port.start_agree(has_ended)?.wait_with(port, serve)? {
                break;
            }
        }
        if left == 0 {
            return Ok(members_of(&team).collect());
        }
    }
}
