import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.quota.*;
import org.apache.kafka.common.resource.*;
import org.apache.kafka.common.serialization.*;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Java's own clients, for the tests to compare with: {@code Peer BROKERS prepare | write TOPIC | read TOPIC}. */
public class Peer {
    public static void main(String[] arguments) throws Exception {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", arguments[0]));
        switch (arguments[1]) {
            case "prepare" -> prepare(settings);
            case "write" -> write(settings, arguments[2]);
            case "read" -> read(settings, arguments[2]);
            default -> throw new IllegalArgumentException(arguments[1]);
        }
    }

    /** The shared broker's policy. For topics whose names begin with `hosted-`, it forbids what a hosted service may. */
    public static class Hosted implements CreateTopicPolicy {
        public void validate(RequestMetadata request) {
            if (!request.topic().startsWith("hosted-")) return;
            if (Long.parseLong(request.configs().getOrDefault("segment.bytes", "52428800")) < 52428800) {
                throw new PolicyViolationException("segments are too small");
            }
            if (request.configs().containsKey("message.timestamp.before.max.ms")) {
                throw new PolicyViolationException("a setting is not allowed");
            }
        }

        public void configure(Map<String, ?> settings) {}

        public void close() {}
    }

    /** SCRAM passwords, quotas, and for the user `app` exactly the ACLs that docs/kafka.md lists. */
    static void prepare(Map<String, Object> settings) throws Exception {
        try (Admin admin = Admin.create(settings)) {
            for (var mechanism : List.of(ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512)) {
                var info = new ScramCredentialInfo(mechanism, 4096);
                var password = new UserScramCredentialUpsertion("admin", info, "scram-secret");
                admin.alterUserScramCredentials(List.of(password)).all().get();
            }
            var slow = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, "throttled"));
            var rates = List.of(
                    new ClientQuotaAlteration.Op("producer_byte_rate", 100_000.0),
                    new ClientQuotaAlteration.Op("consumer_byte_rate", 100_000.0));
            admin.alterClientQuotas(List.of(new ClientQuotaAlteration(slow, rates))).all().get();
            for (String client : List.of("rationed-1", "rationed-2")) {
                var entity = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, client));
                var rate = List.of(new ClientQuotaAlteration.Op("producer_byte_rate", 200_000.0));
                admin.alterClientQuotas(List.of(new ClientQuotaAlteration(entity, rate))).all().get();
            }

            List<AclBinding> acls = new ArrayList<>();
            allow(acls, ResourceType.TOPIC, "shop.", "CREATE", "DELETE", "READ", "WRITE", "DESCRIBE_CONFIGS");
            allow(acls, ResourceType.TOPIC, "shop-closed.", "CREATE", "DELETE", "READ", "WRITE", "DESCRIBE_CONFIGS");
            allow(acls, ResourceType.TOPIC, "shop-in", "READ");
            allow(acls, ResourceType.TOPIC, "shop-out", "WRITE");
            allow(acls, ResourceType.GROUP, "shop", "READ");
            allow(acls, ResourceType.TRANSACTIONAL_ID, "shop", "WRITE");
            admin.createAcls(acls).all().get();
        }
    }

    static void allow(List<AclBinding> acls, ResourceType type, String prefix, String... operations) {
        for (String operation : operations) {
            var entry = new AccessControlEntry("User:app", "*", AclOperation.valueOf(operation), AclPermissionType.ALLOW);
            acls.add(new AclBinding(new ResourcePattern(type, prefix, PatternType.PREFIXED), entry));
        }
    }

    /** In each codec, 300 records in each of three transactions, of which the second is aborted. */
    static void write(Map<String, Object> settings, String topic) {
        for (String codec : List.of("gzip", "snappy", "lz4", "zstd")) {
            settings.putAll(Map.of(
                    "compression.type", codec, "transactional.id", topic, "linger.ms", 1000, "batch.size", 500_000));
            try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
                producer.initTransactions();
                for (String part : List.of("first", "aborted", "last")) {
                    producer.beginTransaction();
                    for (int number = 0; number < 300; number++) {
                        String key = codec + "-" + part + "-" + number;
                        var record = new ProducerRecord<>(topic, key, key.repeat(40));
                        record.headers().add("h", "1".getBytes(UTF_8)).add("h", "2".getBytes(UTF_8));
                        producer.send(record);
                    }
                    producer.flush();
                    if (part.equals("aborted")) producer.abortTransaction();
                    else producer.commitTransaction();
                }
            }
        }
    }

    /** Prints each committed record as `partition key value name=value,..`. */
    static void read(Map<String, Object> settings, String topic) {
        settings.put("isolation.level", "read_committed");
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            var partitions = consumer.partitionsFor(topic).stream().map(p -> new TopicPartition(topic, p.partition()));
            consumer.assign(partitions.toList());
            consumer.seekToBeginning(consumer.assignment());
            var ends = consumer.endOffsets(consumer.assignment());
            while (ends.entrySet().stream().anyMatch(end -> consumer.position(end.getKey()) < end.getValue())) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    var headers = new StringJoiner(",");
                    record.headers().forEach(header -> headers.add(header.key() + "=" + new String(header.value(), UTF_8)));
                    System.out.println(record.partition() + " " + record.key() + " " + record.value() + " " + headers);
                }
            }
        }
    }
}
