/* Appended to nvml.c: the calls that the real nvidia-ctk makes, and the agent does not. */

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **out) {
    for (Card *card = machine->cards; card < machine->cards + MAX_CARDS; card++)
        if (card->present && !strcmp(card->uuid, uuid)) { *out = card; return OK; }
    return NOT_FOUND;
}
