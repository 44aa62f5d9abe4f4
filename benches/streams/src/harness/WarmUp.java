package harness;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;

/**
 * Has the broker's JIT compile what the timed scenarios wait for: small transactions, reads and new topics. A broker
 * in service is warm, while a new one takes four times as long over a commit, and would favour the later engine.
 */
record WarmUp(Cluster cluster) {
    private static final int SECONDS = 40;
    private static final int WRITERS = 8;
    private static final String TOPIC = "warm-up";

    void run() throws Exception {
        cluster.deleteAllBut();
        List<TopicPartition> partitions = cluster.create(List.of(TOPIC), WRITERS, Map.of());
        long until = System.nanoTime() + Duration.ofSeconds(SECONDS).toNanos();
        List<Callable<Void>> jobs = new ArrayList<>(List.of(() -> read(partitions, until), () -> createTopics(until)));
        partitions.forEach(partition -> jobs.add(() -> transact(partition, until)));
        ExecutorService threads = Executors.newFixedThreadPool(jobs.size());
        try (Feed feed = new Feed(cluster, TOPIC, 1000, n -> Bid.number(n, 1000))) {
            feed.start();
            for (Future<Void> job : threads.invokeAll(jobs)) job.get();
        }
        threads.shutdown();
    }

    @SuppressWarnings("removal")
    private Void transact(TopicPartition partition, long until) {
        try (var producer = cluster.transactionalProducer(partition.toString())) {
            producer.initTransactions();
            while (System.nanoTime() < until) {
                producer.beginTransaction();
                producer.send(new ProducerRecord<>(TOPIC, partition.partition(), "key", "{}"));
                producer.sendOffsetsToTransaction(Map.of(partition, new OffsetAndMetadata(0)), new ConsumerGroupMetadata(TOPIC));
                producer.commitTransaction();
            }
        }
        return null;
    }

    private Void read(List<TopicPartition> partitions, long until) {
        try (var reader = cluster.reader(partitions)) {
            while (System.nanoTime() < until) reader.poll(Duration.ofMillis(100));
        }
        return null;
    }

    private Void createTopics(long until) throws Exception {
        for (int n = 0; System.nanoTime() < until; n++) cluster.create(List.of(TOPIC + "-" + n), 1, Map.of());
        return null;
    }
}
