"""What each action does. Each method takes the action's fields and returns how much good it did."""

from grpo_course.envs.incident.incident import Incident
from grpo_course.envs.incident.system import BAD_CHANGE, CURES, NEEDS, RISKY

HARM = 0.0
WASTE = 0.25
HELP = 0.5
PROGRESS = 1.0


class Effects:
    def __init__(self, incident: Incident) -> None:
        self.incident = incident
        self.board = incident.board
        self.system = incident.system
        self.scenario = incident.scenario

    def _once(self, deed: str, worth: float = HELP) -> float:
        """Doing a thing a second time earns nothing more."""
        again = deed in self.incident.done_before
        self.incident.done_before |= {deed}
        return WASTE if again else worth

    def _learn(self, note: str) -> float:
        self.board.note(note)
        return self._once(note)

    def _refuse(self, why: str) -> float:
        self.board.note(why)
        return WASTE

    def classify(self, severity: str) -> float:
        self.incident.classified = severity == self.scenario.severity
        self.board.phase = "investigation"
        return PROGRESS if self.incident.classified else HELP

    def route(self, service: str) -> float:
        """Page a service's team. If the fault is theirs, they halve its damage."""
        if not self.system.probe(service).own:
            return self._refuse(f"the {service} team finds no fault of its own")
        self.incident.shielded |= {service}
        return self._learn(f"the {service} team is limiting the damage")

    def respond(self, message: str) -> float:
        self.board.replied = True
        return self._once("respond", HELP if self.board.guided else PROGRESS)

    def escalate(self, service: str) -> float:
        if service != self.board.lead:
            return self._refuse(f"no approval: no logs blame {service}")
        needed = not (self.board.approved or self.board.guided) and CURES.get(self.board.cause) in RISKY
        self.board.approved = True
        return PROGRESS if needed else WASTE

    def request_info(self, topic: str) -> float:
        if topic == "symptom":
            return self._learn(f"the user sees errors from {', '.join(self.incident.failing)}")
        self.board.impact = self.scenario.severity
        return self._once("impact")

    def resolve(self, service: str) -> float:
        self.incident.close()
        blamed = any(fault.service == service for fault in self.incident.verified)
        if not blamed or self.board.phase != "resolution":
            return HARM
        finished = self.board.status == "done" and (self.board.guided or self.board.replied)
        return PROGRESS if finished else WASTE

    def check_monitoring(self, service: str) -> float:
        """The health of a service, and of those that it calls."""
        states = [f"{n} {'down' if n in self.incident.failing else 'up'}" for n in (service, *NEEDS[service])]
        return self._learn(f"monitoring: {', '.join(states)}")

    def probe_service(self, service: str) -> float:
        reading = self.system.probe(service)
        if not reading.healthy:
            self.board.lead = reading.upstream or service
        where = "fails by itself" if reading.own else f"fails at {reading.upstream}"
        return self._learn(f"probe: {service} {'answers' if reading.healthy else where}")

    def fetch_logs(self, service: str) -> float:
        board = self.board
        reading = self.system.log(service)
        if herring := self.scenario.herrings.get(service):
            board.note(f"{service} warning: possible {herring}")
        if reading.own == BAD_CHANGE:
            board.note(f"{service} logs: {BAD_CHANGE}")
            board.phase = "response"
            board.progress = "failed"
            board.lead = service
            return self._once(f"bad change on {service}")
        if reading.own:
            return self._diagnose(service, reading.own)
        if reading.upstream and board.phase == "investigation":
            on_trail = service == board.lead
            board.lead = reading.upstream
            return self._once(
                f"trail {service} {len(self.incident.verified)}", PROGRESS if on_trail else HELP
            )
        return self._learn(f"{service} logs: no fault of its own")

    def _diagnose(self, service: str, cause: str) -> float:
        board = self.board
        incident = self.incident
        faults = {f for f in incident.struck if (f.service, f.cause) == (service, cause)}
        news = not faults <= incident.found
        incident.found = incident.found | faults
        if (board.lead, board.cause) != (service, cause):
            board.lead = service
            board.cause = cause
            board.tried = ()
            board.approved = False
            board.phase = "response"
            board.progress = "diagnosed"
        return PROGRESS if news else WASTE

    def fetch_user_data(self, user: int) -> float:
        """The reporter's account shows how much is at stake."""
        if user != self.scenario.user:
            return self._refuse(f"user {user} has reported nothing")
        return self.request_info("impact")

    def check_billing(self, user: int) -> float:
        """Refund what was wrongly charged while payments was failing."""
        if user != self.scenario.user or not self.incident.billing_errors:
            return self._refuse(f"user {user} is owed nothing")
        self.incident.billing_errors = 0.0
        return self._learn(f"user {user} was refunded")

    def query_kb(self, cause: str) -> float:
        fix = (self.scenario.articles | self.incident.articles)[cause]
        return self._learn(f"article: {fix} cures {cause}")

    def check_policy(self, fix: str) -> float:
        risky = fix in RISKY and not self.board.guided
        return self._learn(f"policy: {fix} needs {'logs and' if risky else 'no'} approval")

    def query_incident_history(self, cause: str) -> float:
        """Never stale, but it has seen only some causes."""
        known = cause in self.scenario.history
        return self._learn(f"history: {f'{CURES[cause]} cured' if known else 'no earlier'} {cause}")

    def follow_runbook_step(self, service: str, step: int) -> float:
        """In order: drain the traffic, read the logs, and apply the runbook's fix, which may be stale."""
        if step != (next_step := self.incident.runbook.get(service, 0) + 1):
            return self._refuse(f"the {service} runbook is at step {next_step}")
        if step == 3 and not (self.board.cause and service == self.board.lead):
            return self._refuse(f"the {service} runbook has no cause to cure")
        self.incident.runbook = self.incident.runbook | {service: step % 3}
        if step == 1:
            self.incident.shielded |= {service}
            return self._learn(f"{service} is drained")
        if step == 2:
            return self.fetch_logs(service)
        return self.apply_fix(service, self.scenario.runbooks[self.board.cause])

    def apply_fix(self, service: str, fix: str) -> float:
        board = self.board
        if fix in RISKY and not (service == board.lead and (board.approved or board.guided)):
            return self._refuse(f"{fix} on {service} needs logs and approval")
        cured = self.system.fix(service, fix)
        self.incident.wrong_fixes += not cured
        if service == board.lead:
            board.progress = "patched"
            board.tried = tuple(dict.fromkeys((*board.tried, fix)))
        else:
            board.note(f"applied {fix} to {service}")
        return PROGRESS if cured else HARM

    def verify_fix(self, service: str) -> float:
        board = self.board
        incident = self.incident
        own = self.system.probe(service).own
        if service != board.lead:
            return self._refuse(f"no logs blame {service}")
        if own:
            worth = PROGRESS if board.progress == "patched" else WASTE
            board.progress = "failed" if own == BAD_CHANGE else "diagnosed"
            if own not in (BAD_CHANGE, board.cause):  # a second fault lay behind the first
                self._diagnose(service, own)
            return worth
        cleared = {fault: board.turn + 1 for fault in incident.struck if fault.service == service}
        incident.verified = cleared | incident.verified
        if incident.measure():
            incident.raise_alert()
        else:
            board.phase = "resolution"
            board.tried = ()
            board.told = False  # this is news to everyone
        return PROGRESS

    def rollback_fix(self, service: str) -> float:
        if not self.system.roll_back(service):
            return self._refuse(f"{service} has no bad change")
        if service == self.board.lead:
            self.board.progress = "diagnosed" if self.system.probe(service).own else "patched"
        return PROGRESS

    def notify_stakeholders(self, service: str) -> float:
        """News buys patience, and they want to hear again once it is over."""
        board = self.board
        if service not in (board.alert, board.lead):
            return self._refuse(f"nobody is asking about {service}")
        wanted = board.waiting or (board.phase == "resolution" and not board.told)
        self.incident.last_news = board.turn
        board.told = board.phase == "resolution"
        return PROGRESS if wanted else WASTE

    def write_postmortem(self, service: str, cause: str, summary: str = "") -> float:
        """The first one stands, so causes can't be tried in turn."""
        if self.board.written:
            return WASTE
        right = any((f.service, f.cause) == (service, cause) for f in self.incident.struck)
        self.board.written = True
        self.incident.postmortem = 1 if right else -1
        return PROGRESS if right else HARM

    def update_kb(self, cause: str, fix: str) -> float:
        if self.board.filed:
            return WASTE
        right = CURES[cause] == fix and any(fault.cause == cause for fault in self.incident.struck)
        self.incident.articles = self.incident.articles | {cause: fix}
        self.board.filed = True
        self.incident.article = 1 if right else -1
        return (HELP if self.board.guided else PROGRESS) if right else HARM
